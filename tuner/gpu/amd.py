"""AMD cards, through amdgpu's files in sysfs."""

import math
from collections.abc import Collection
from pathlib import Path

from tuner import system
from tuner.gpu.card import Card, DrmCard, Reading, node_options
from tuner.records import Device
from tuner.units import MIB

NAME, DEVICE_PATTERN = "AMD", r"^ROCm|AMD|Radeon"
MASKS = {"ROCR_VISIBLE_DEVICES": "ROCm", "HIP_VISIBLE_DEVICES": "ROCm"}
container_options = node_options


class AmdCard(DrmCard):
    """A card or APU that amdgpu drives."""

    def read(self, pids: Collection[int]) -> Reading | None:
        used, total = self._read_mib("mem_info_vram_used"), self._read_mib("mem_info_vram_total")
        if used is None or not total:
            return None
        return Reading(used, total, total - used, mapped_ram=self._read_mib("mem_info_gtt_used"))

    def shares_host_memory(self, device: Device) -> bool:
        """Return True if the device's memory includes GTT, where an APU keeps a model by design.

        On an APU, Vulkan lists the carve-out and GTT together. ROCm lists one or the other.
        """
        vram, gtt = self._read_mib("mem_info_vram_total"), self._read_mib("mem_info_gtt_total")
        if not vram or math.isclose(device.total_mib, vram, rel_tol=0.01):
            return False
        is_gtt = device.backend == "ROCm" and math.isclose(device.total_mib, gtt or 0, rel_tol=0.01)
        return is_gtt or device.total_mib > 1.1 * vram

    def carve_out_mib(self, device: Device) -> int:
        """Return the VRAM that the firmware set aside, which ROCm leaves unused if it has GTT."""
        return 0 if device.backend == "ROCm" else self._read_mib("mem_info_vram_total") or 0

    def nodes(self) -> list[Path]:
        return [Path("/dev/kfd"), *super().nodes()]  # ROCm's, for every card.

    def busy_percent(self) -> int | None:
        return self._read_int("gpu_busy_percent")

    def _read_mib(self, file_name: str) -> int | None:
        size = self._read_int(file_name)
        return None if size is None else size // MIB

    def _read_int(self, file_name: str) -> int | None:
        text = system.read_or_empty(self.folder / file_name).strip()
        return int(text) if text.isdigit() else None


def cards() -> list[Card]:
    return AmdCard.find_all(NAME, "0x1002")
