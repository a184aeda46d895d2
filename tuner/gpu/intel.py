"""Intel cards, through fdinfo. The driver reports each process's use, but not the card's."""

import re
from collections.abc import Collection, Iterable

from tuner.gpu.card import Card, DrmCard, Reading, node_options
from tuner.records import Device
from tuner.units import GIB, MIB

NAME, DEVICE_PATTERN = "Intel", r"^SYCL|Intel"
MASKS = {"ONEAPI_DEVICE_SELECTOR": None}
container_options = node_options
_VRAM_FIELD = re.compile(r"drm-resident-(vram|local)\d+")  # As xe and i915 name the region.
_MAPPED_FIELD = re.compile(r"drm-resident-gtt")
_UNITS = {"": 1, "KiB": 1024, "MiB": MIB, "GiB": GIB}
_INTEGRATED_ADDRESS = "0000:00:02.0"


class IntelCard(DrmCard):
    """A card or integrated GPU that xe or i915 drives."""

    def read(self, pids: Collection[int]) -> Reading | None:
        clients = {key: fields for pid in pids for key, fields in self.clients(pid).items()}
        used = _total_mib(clients.values(), _VRAM_FIELD)
        if used is None:
            return None
        return Reading(used, mapped_ram=_total_mib(clients.values(), _MAPPED_FIELD))

    def shares_host_memory(self, device: Device) -> bool:
        return self.pci == _INTEGRATED_ADDRESS


def cards() -> list[Card]:
    return IntelCard.find_all(NAME, "0x8086")


def _total_mib(clients: Iterable[dict[str, str]], wanted: re.Pattern[str]) -> int | None:
    """Return the sum of the clients' fields whose names match, or None if there are none."""
    sizes = [
        int(size[1]) * _UNITS[size[2] or ""]
        for fields in clients
        for name, text in fields.items()
        if wanted.fullmatch(name) and (size := re.fullmatch(r"(\d+)\s*([KMG]iB)?\s*", text))
    ]
    return sum(sizes) // MIB if sizes else None
