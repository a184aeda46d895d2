"""The base class of every vendor's cards, and what Linux's graphics drivers have in common."""

import contextlib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from tuner import system
from tuner.accounts import is_root
from tuner.records import Device, RunOption, Runtime


@dataclass(frozen=True)
class Reading:
    """A card's memory in MiB. `free` is None if the driver reports only each process's use."""

    used: int
    total: int | None = None
    free: int | None = None
    mapped_ram: int | None = None
    """System memory that the GPU is using (GTT), which is where VRAM overflows to."""


@dataclass(frozen=True)
class Card:
    """A GPU as its driver sees it. A vendor's subclass overrides what its driver can report."""

    vendor: str
    number: int
    """The number that the vendor's own tool shows."""
    id: str
    """An identifier that is stable across reboots: a UUID, or else a PCI address."""
    name: str
    pci: str | None

    def read(self, pids: Collection[int]) -> Reading | None:
        """Return the card's memory use, or that of `pids` if the driver only reports by process."""
        return None

    def shares_host_memory(self, device: Device) -> bool:
        """Return True if the server's device for this card allocates from the host's RAM."""
        return False

    def carve_out_mib(self, device: Device) -> int:
        """Return how much a device that shares the host's RAM can allocate before it takes any."""
        return 0

    def users(self) -> list[int]:
        """Return the ids of the processes that hold the card, as far as tune may see them."""
        return []

    def busy_percent(self) -> int | None:
        return None

    def nodes(self) -> list[Path]:
        """Return the device files through which a program uses the card."""
        return []


@dataclass(frozen=True)
class DrmCard(Card):
    """A card that Linux describes in sysfs and fdinfo."""

    folder: Path
    """The PCI device's folder in sysfs, which is named for its address."""

    @classmethod
    def find_all(cls, vendor: str, pci_vendor_id: str) -> list[Card]:
        """Return a vendor's cards in PCI order, as the vendors' tools number them."""
        links = system.DRM_FOLDER.glob("card[0-9]*/device")  # The N of cardN is arbitrary.
        folders = {link.resolve() for link in links}
        ours = (f for f in folders if system.read_or_empty(f / "vendor").strip() == pci_vendor_id)
        return [
            cls(vendor, number, folder.name, f"{vendor} GPU", folder.name, folder)
            for number, folder in enumerate(sorted(ours, key=lambda folder: folder.name))
        ]

    def nodes(self) -> list[Path]:
        names = (each.name for each in sorted(self.folder.glob("drm/*")))
        return [Path("/dev/dri", name) for name in names if name.startswith(("card", "render"))]

    def users(self) -> list[int]:
        return [pid for pid in psutil.pids() if self.clients(pid)]

    def clients(self, pid: int) -> dict[str, dict[str, str]]:
        """Return a process's fdinfo for the card by client id, which several files can share."""
        found = {}
        process = system.PROCESS_FOLDER / str(pid)
        with contextlib.suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if descriptor.readlink().parent == Path("/dev/dri"):
                        text = system.read_or_empty(process / "fdinfo" / descriptor.name)
                        fields = dict(re.findall(r"^(drm-[\w-]+):\s*(.*)", text, re.MULTILINE))
                        if fields.get("drm-pdev") == self.pci:
                            found[fields.get("drm-client-id", "")] = fields
        return found


def node_options(cards: Iterable[Card], runtime: Runtime) -> list[RunOption]:
    """Return the options that give a container the cards' device files and their groups."""
    owners = {node: _group_of(node) for card in cards for node in card.nodes()}
    groups = {str(group) for group in owners.values() if group}
    if groups and runtime is Runtime.PODMAN and not is_root():
        groups = {"keep-groups"}  # Its user namespace has no number for the machine's groups.
    devices = [("--device", str(node)) for node, group in owners.items() if group is not None]
    return [*devices, *(("--group-add", group) for group in sorted(groups))]


def _group_of(node: Path) -> int | None:
    return node.stat().st_gid if node.exists() else None
