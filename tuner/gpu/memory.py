"""A trial's memory: the peaks while its server runs, and the limits that they must keep."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Event, Thread
from typing import Self

import psutil

from tuner import system
from tuner.gpu.card import Card, Reading
from tuner.launchers.base import ServerProcess
from tuner.records import Failure, Gpu, Shortage, Status, VramPeak

RELEASE_S = 20
"""How long a driver may take to free the memory of a server that has exited."""
_INTERVAL_S = 0.05
_SAMPLES_PER_TREE_WALK = 10  # Finding a process's children means reading every process.
_RELEASED_WITHIN_MIB = 64
_STAGING_MIB = 384
"""System memory that a driver maps for transfers even when nothing has overflowed."""


class Meter:
    """A record of one GPU's peak memory use over one trial, and of its use beforehand."""

    def __init__(self, gpu: Gpu, card: Card | None) -> None:
        self.gpu = gpu
        self._card = None if gpu.unified else card
        self.idle = self._read(())
        self._peak: Reading | None = None
        self._mapped_ram_mib: int | None = None

    @property
    def has_driver(self) -> bool:
        return self._card is not None

    @property
    def free_mib(self) -> int:
        """The memory that was free before the trial."""
        free = self.idle.free if self.idle else None
        return self.gpu.device.free_mib if free is None else free

    def sample(self, pids: Sequence[int]) -> None:
        """Read the card once, and keep the highest figures so far."""
        if reading := self._read(pids):
            if self._peak is None or reading.used > self._peak.used:
                self._peak = reading
            if reading.mapped_ram is not None:
                self._mapped_ram_mib = max(self._mapped_ram_mib or 0, reading.mapped_ram)

    def peak(self, logged_mib: float | None = None) -> VramPeak:
        """Return the driver's peak, or else the size of the buffers that the server logged."""
        device, peak, idle = self.gpu.device, self._peak, self.idle or Reading(0)
        if peak is None and logged_mib is None:
            return VramPeak(gpu=self.gpu.number, used=None, total=device.total_mib, rpc=device.rpc)
        seen = peak or Reading(round(logged_mib or 0))
        own = max(0, seen.used - idle.used) if peak else seen.used
        mapped = self._mapped_ram_mib
        return VramPeak(
            gpu=self.gpu.number,
            used=seen.used,
            total=seen.total or device.total_mib,
            free=device.free_mib - own if seen.free is None else seen.free,
            own=own,
            spilled=None if mapped is None else max(0, mapped - (idle.mapped_ram or 0)),
            source="driver" if peak else "server log",
            rpc=device.rpc,
        )

    def is_released(self) -> bool:
        """Return True if the card's use is back to what it was before the trial, or unknown."""
        now = self._read(())
        return not (now and self.idle) or now.used <= self.idle.used + _RELEASED_WITHIN_MIB

    def _read(self, pids: Sequence[int]) -> Reading | None:
        return self._card.read(pids) if self._card else None


class MemoryWatch:
    """A context manager that samples a server's VRAM and RAM, and other programs' CPU use.

    It samples in a thread of its own, so that a slow request cannot hide a peak.
    """

    def __init__(self, meters: Sequence[Meter], child: ServerProcess) -> None:
        self._meters = meters
        self._child = child
        self._stop = Event()
        self._thread = Thread(target=self._run, daemon=True)
        self._started = time.monotonic()
        self._others_before_s = _others_cpu_s()
        self.other_cpu_cores: float | None = None
        self.ram_mib = 0
        self.available_ram_mib = system.available_ram_mib()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        if server_s := self._child.cpu_s():
            others_s = _others_cpu_s() - self._others_before_s - server_s
            self.other_cpu_cores = round(max(0, others_s) / (time.monotonic() - self._started), 2)

    def _run(self) -> None:
        pids: list[int] = []
        for count in itertools.count():
            last = self._stop.wait(_INTERVAL_S)
            if last or count % _SAMPLES_PER_TREE_WALK == 0:
                pids = self._child.pids()
                self.ram_mib = max(self.ram_mib, self._child.ram_mib())
                self.available_ram_mib = system.available_ram_mib()
            for meter in self._meters:
                meter.sample(pids)
            if last:
                return


def _others_cpu_s() -> float:
    """Return the CPU time that went to anything but tune, including a hypervisor's other guests."""
    times = psutil.cpu_times()
    busy = sum(getattr(times, part, 0) for part in ("user", "nice", "system", "steal"))
    return float(busy) - time.process_time()


def wait_for_release(meters: Sequence[Meter], timeout_s: float) -> list[int]:
    """Wait for the GPUs to free a trial's memory, and return the numbers of those that did not.

    Drivers free memory some time after a process ends.
    """
    deadline = time.monotonic() + timeout_s
    while True:
        holding = [meter.gpu.number for meter in meters if not meter.is_released()]
        if not holding or time.monotonic() > deadline:
            return holding
        time.sleep(_INTERVAL_S)


def with_spill(
    peak: VramPeak,
    pinned_mib: float,
    logged_mib: float | None = None,
    largest_tensor_mib: float = 0,
) -> VramPeak:
    """Return the peak with `spilled` reduced to real overflow from VRAM, and counted as used.

    Without Resizable BAR, Vulkan uploads through a buffer in system memory that grows to the
    largest tensor. So that much is a spill only if VRAM holds less than the server put there.
    """
    if peak.spilled is None:
        return peak
    unexplained = round(peak.spilled - pinned_mib)
    allowed_mib: float = _STAGING_MIB
    if (peak.own or 0) >= (logged_mib or 0):
        allowed_mib += largest_tensor_mib
    spilled = unexplained if unexplained > allowed_mib else 0
    free = None if peak.free is None else peak.free - spilled
    return peak.model_copy(
        update={"spilled": spilled, "own": (peak.own or 0) + spilled, "free": free}
    )


@dataclass(frozen=True)
class Limits:
    """The memory that is free for a trial. The sequences have an entry for each GPU of the run."""

    free_mib: Sequence[int]
    metered: Sequence[bool]
    """Whether the driver reports use. Its figure includes overhead that the server's log omits."""
    headroom_mib: int
    vram_limit_mib: Sequence[int] | None
    available_ram_mib: Callable[[], int]
    ram_limit_mib: int | None = None
    """The most system memory that the server's unit lets it use."""

    def budget_mib(self, index: int, free_mib: float) -> float:
        """Return how much of `free_mib` the server may use on the GPU at `index`."""
        budget = free_mib - self.headroom_mib
        return min(budget, self.vram_limit_mib[index]) if self.vram_limit_mib else budget

    def budgets_mib(self) -> list[float]:
        return [self.budget_mib(index, free) for index, free in enumerate(self.free_mib)]

    def breach(self, vram: Sequence[VramPeak]) -> Failure | None:
        """Return a failure for the first GPU whose measured peak spilled or broke a limit."""
        for index, peak in enumerate(vram):
            if cause := self._breach_cause(index, peak):
                shortage = Shortage(place="gpu", gpu=peak.gpu)
                return Failure(status=Status.OVER_LIMIT, cause=cause, shortage=shortage)
        return None

    def ram_breach(self, ram_mib: int) -> Failure | None:
        """Return a failure if the server's peak resident memory broke its unit's limit."""
        if not self.ram_limit_mib or ram_mib <= self.ram_limit_mib:
            return None
        cause = f"used {ram_mib} MiB of RAM, over its unit's limit of {self.ram_limit_mib}"
        return Failure(status=Status.OVER_LIMIT, cause=cause, shortage=Shortage(place="host"))

    def _breach_cause(self, index: int, peak: VramPeak) -> str | None:
        if peak.spilled:
            return f"{peak.spilled} MiB spilled from GPU {peak.gpu} into system RAM"
        if not peak.own:
            return None
        if self.vram_limit_mib and peak.own > (limit := self.vram_limit_mib[index]):
            return f"used {peak.own} MiB of GPU {peak.gpu}, over the limit of {limit}"
        if peak.free is not None and peak.free < self.headroom_mib:
            return (
                f"left {peak.free} MiB free on GPU {peak.gpu}, "
                f"under the headroom of {self.headroom_mib}"
            )
        return None
