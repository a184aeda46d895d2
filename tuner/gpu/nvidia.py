"""NVIDIA cards, through NVML. Any query can be unsupported, and none of them stops a run."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import pynvml

from tuner.gpu.card import Card, Reading
from tuner.units import MIB


@dataclass(frozen=True)
class NvidiaCard:
    number: int
    id: str
    name: str
    pci: str | None
    handle: object
    vendor: str = "NVIDIA"

    def read(self, pids: Collection[int]) -> Reading | None:
        # Version 2 leaves out what the driver reserves, as nvidia-smi does. Old drivers lack it.
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, self.handle, pynvml.nvmlMemory_v2)
        memory = memory or _ask(pynvml.nvmlDeviceGetMemoryInfo, self.handle)
        if memory is None:
            return None
        return Reading(memory.used // MIB, memory.total // MIB, memory.free // MIB)

    def shares_host_memory(self, usable_mib: int) -> bool:
        """Boards such as the GB10 have no memory of their own to report."""
        return self.read(()) is None

    def users(self) -> list[int]:
        computing = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self.handle) or []
        # A Vulkan server is listed as a graphics process.
        drawing = _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, self.handle) or []
        return sorted({process.pid for process in computing + drawing})

    def busy_percent(self) -> int | None:
        rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, self.handle)
        return int(rates.gpu) if rates else None


def cards() -> list[Card]:
    """In NVML's order, which is nvidia-smi's. CUDA_VISIBLE_DEVICES has no effect on it."""
    _ask(pynvml.nvmlInit)
    found: list[Card] = []
    for number in range(_ask(pynvml.nvmlDeviceGetCount) or 0):
        handle = _ask(pynvml.nvmlDeviceGetHandleByIndex, number)
        if handle is not None and (uuid := _ask(pynvml.nvmlDeviceGetUUID, handle)):
            bus = _ask(pynvml.nvmlDeviceGetPciInfo, handle)
            # NVML pads the domain to eight digits; llama.cpp and sysfs to four.
            pci = _text(bus.busId)[-12:].lower() if bus else None
            name = _text(_ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU")
            found.append(NvidiaCard(number, _text(uuid), name, pci, handle))
    return found


def driver_version() -> str | None:
    version = _ask(pynvml.nvmlSystemGetDriverVersion)
    return _text(version) if version else None


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
