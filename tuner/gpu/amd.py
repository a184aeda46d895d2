"""AMD cards, through amdgpu's files in sysfs."""

from collections.abc import Collection

from tuner import system
from tuner.gpu.card import Card, Reading
from tuner.gpu.drm import DrmCard, device_folders
from tuner.units import MIB


class AmdCard(DrmCard):
    vendor = "AMD"
    name = "AMD GPU"

    def read(self, pids: Collection[int]) -> Reading | None:
        used, total = self._mib("mem_info_vram_used"), self._mib("mem_info_vram_total")
        if used is None or not total:
            return None
        return Reading(used, total, total - used, mapped_ram=self._mib("mem_info_gtt_used"))

    def shares_host_memory(self, usable_mib: int) -> bool:
        """An APU offers more than its small carve-out, and keeps the model in GTT by design."""
        return usable_mib > 1.1 * (self._mib("mem_info_vram_total") or usable_mib)

    def busy_percent(self) -> int | None:
        return self._number("gpu_busy_percent")

    def _mib(self, file_name: str) -> int | None:
        size = self._number(file_name)
        return None if size is None else size // MIB

    def _number(self, file_name: str) -> int | None:
        text = system.read_or_empty(self.folder / file_name).strip()
        return int(text) if text.isdigit() else None


def cards() -> list[Card]:
    return [AmdCard(number, folder) for number, folder in enumerate(device_folders("0x1002"))]
