"""Watching memory while a server runs, and keeping the peaks."""

import time
from collections.abc import Sequence
from threading import Event, Thread
from types import TracebackType

import psutil

from tuner import system
from tuner.gpu.card import Card, Reading
from tuner.process import Child
from tuner.records import Gpu, VramPeak

_INTERVAL_S = 0.05
_SAMPLES_PER_TREE_WALK = 10  # Finding a process's children means reading every process.
_RELEASED_WITHIN_MIB = 64


class Meter:
    """One GPU's peak over one trial, against what it held beforehand."""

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
        """Before the trial."""
        free = self.idle.free if self.idle else None
        return self.gpu.device.free_mib if free is None else free

    def sample(self, pids: Sequence[int]) -> None:
        if reading := self._read(pids):
            if self._peak is None or reading.used > self._peak.used:
                self._peak = reading
            if reading.mapped_ram is not None:
                self._mapped_ram_mib = max(self._mapped_ram_mib or 0, reading.mapped_ram)

    def peak(self, logged_mib: float | None = None) -> VramPeak:
        """The driver's figures, or where it has none, the buffer sizes that the server logged."""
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
        now = self._read(())
        return not (now and self.idle) or now.used <= self.idle.used + _RELEASED_WITHIN_MIB

    def _read(self, pids: Sequence[int]) -> Reading | None:
        return self._card.read(pids) if self._card else None


class Sampler:
    """Samples in a thread of its own, so that a slow request cannot hide a peak."""

    def __init__(self, meters: Sequence[Meter], child: Child) -> None:
        self._meters = meters
        self._child = child
        self._stop = Event()
        self._thread = Thread(target=self._run, daemon=True)
        self._started = time.monotonic()
        self._others_before_s = _others_cpu_s()
        self.other_cpu_cores: float | None = None
        self.ram_mib = 0
        self.available_ram_mib = system.available_ram_mib()

    def __enter__(self) -> "Sampler":
        self._thread.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._stop.set()
        self._thread.join()
        if server_s := self._child.cpu_s():
            others_s = _others_cpu_s() - self._others_before_s - server_s
            self.other_cpu_cores = round(max(0, others_s) / (time.monotonic() - self._started), 2)

    def _run(self) -> None:
        count, pids = 0, [self._child.pid]
        while True:
            last = self._stop.wait(_INTERVAL_S)
            if last or count % _SAMPLES_PER_TREE_WALK == 0:
                pids = self._child.pids()
                self.ram_mib = max(self.ram_mib, self._child.ram_mib())
                self.available_ram_mib = system.available_ram_mib()
            for meter in self._meters:
                meter.sample(pids)
            if last:
                return
            count += 1


def _others_cpu_s() -> float:
    """CPU time that went to anything but tune, a hypervisor's other guests included."""
    times = psutil.cpu_times()
    busy = sum(getattr(times, part, 0) for part in ("user", "nice", "system", "steal"))
    return float(busy) - time.process_time()


def wait_for_release(meters: Sequence[Meter], timeout_s: float) -> list[int]:
    """Drivers free memory some time after a process ends. Returns the GPUs that still hold it."""
    deadline = time.monotonic() + timeout_s
    while True:
        holding = [meter.gpu.number for meter in meters if not meter.is_released()]
        if not holding or time.monotonic() > deadline:
            return holding
        time.sleep(_INTERVAL_S)
