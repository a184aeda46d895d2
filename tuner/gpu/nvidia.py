"""NVIDIA cards, through NVML. Any query can fail, and no failure stops a run."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pynvml

from tuner.gpu.card import Card, Reading
from tuner.launchers.run_line import gpu_options
from tuner.records import Device, RunOption, Runtime
from tuner.units import MIB

NAME, DEVICE_PATTERN = "NVIDIA", r"^CUDA|NVIDIA|GeForce|Tesla|Quadro"
CUDA_MASK = "CUDA_VISIBLE_DEVICES"
MASKS = {CUDA_MASK: "CUDA"}


@dataclass(frozen=True)
class NvidiaCard(Card):
    """A whole card, or one MIG instance, which has the number and address of its card."""

    handle: object = field(compare=False)  # A ctypes pointer, which cannot be hashed.

    def read(self, pids: Collection[int]) -> Reading | None:
        # Version 2 leaves out what the driver reserves, as nvidia-smi does. Old drivers lack it.
        memory = _query(pynvml.nvmlDeviceGetMemoryInfo, self.handle, pynvml.nvmlMemory_v2)
        memory = memory or _query(pynvml.nvmlDeviceGetMemoryInfo, self.handle)
        if memory is None:
            return None
        return Reading(memory.used // MIB, memory.total // MIB, memory.free // MIB)

    def shares_host_memory(self, device: Device) -> bool:
        """Return True for a board such as the GB10, whose memory query is "not supported".

        Any other failure, such as a lack of permission, says nothing about its memory.
        """
        try:
            pynvml.nvmlDeviceGetMemoryInfo(self.handle)
        except Exception as error:
            return isinstance(error, pynvml.NVMLError_NotSupported) and not is_mig(self.id)
        return False

    def users(self) -> list[int]:
        computing = _query(pynvml.nvmlDeviceGetComputeRunningProcesses, self.handle) or []
        # A Vulkan server is listed as a graphics process.
        drawing = _query(pynvml.nvmlDeviceGetGraphicsRunningProcesses, self.handle) or []
        return sorted({process.pid for process in computing + drawing})

    def busy_percent(self) -> int | None:
        rates = _query(pynvml.nvmlDeviceGetUtilizationRates, self.handle)
        return int(rates.gpu) if rates else None


def cards() -> list[Card]:
    """Return the cards in nvidia-smi's order, with MIG instances in place of their card.

    CUDA_VISIBLE_DEVICES has no effect on the list.
    """
    _query(pynvml.nvmlInit)
    found: list[Card] = []
    for number in range(_query(pynvml.nvmlDeviceGetCount) or 0):
        if (whole := _query(pynvml.nvmlDeviceGetHandleByIndex, number)) is None:
            continue
        pci = _query(_pci_address, whole)
        for handle in _usable_handles(whole):
            if uuid := _query(pynvml.nvmlDeviceGetUUID, handle):
                name = _query(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU"
                found.append(NvidiaCard(NAME, number, uuid, name, pci, handle))
    return found


def container_options(cards: Iterable[Card], runtime: Runtime) -> list[RunOption]:
    """Return the options by which NVIDIA's Container Toolkit gives a container the cards."""
    return gpu_options(runtime, [card.id for card in cards], None)


def driver_version() -> str | None:
    return _query(pynvml.nvmlSystemGetDriverVersion) or None


def is_mig(names: str) -> bool:
    """Return True if a UUID, or any entry of a mask, names a MIG instance."""
    return "MIG-" in names.upper()


def has_mig_mask(env: Mapping[str, str]) -> bool:
    return is_mig(env.get(CUDA_MASK, ""))


def _usable_handles(card: object) -> list[object]:
    """Return the handles of a card's MIG instances, or its own handle if MIG is off."""
    enabled, _pending = _query(pynvml.nvmlDeviceGetMigMode, card) or (False, False)
    if not enabled:
        return [card]
    slots = range(_query(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0)
    handles = (_query(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot) for slot in slots)
    return [handle for handle in handles if handle is not None]


def _pci_address(card: object) -> str:
    # NVML pads the domain to eight digits; llama.cpp and sysfs to four.
    return str(pynvml.nvmlDeviceGetPciInfo(card).busId)[-12:].lower()


def _query(function: Callable[..., Any], *arguments: object) -> Any:
    """Return an NVML function's result, or None if the call fails.

    Not every failure is an NVMLError: pynvml decodes whatever bytes the driver left in a buffer.
    """
    with contextlib.suppress(Exception):
        return function(*arguments)
    return None
