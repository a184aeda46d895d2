"""One attempt at a trial on this machine: start the server, run its task, and stop it."""

import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread
from typing import Self

import httpx

from tuner import system
from tuner.engines import engine_of
from tuner.engines.base import HOST, EngineJob, Symptom
from tuner.gpu.card import Card
from tuner.gpu.memory import RELEASE_S, MemoryWatch, Meter, wait_for_release, with_spill
from tuner.launchers.base import ServerProcess
from tuner.progress import Listener
from tuner.records import (
    Blame,
    Failure,
    Progress,
    Shortage,
    Stage,
    Status,
    Texts,
    Trial,
    TrialSpec,
    VramPeak,
)
from tuner.search.executor import Pruner
from tuner.store.files import log_heading, read_trial_log, trial_log_path
from tuner.workloads.agents import SavedPrefixes
from tuner.workloads.endpoint import Address, TrialAborted
from tuner.workloads.pooling import PoolingWorkload
from tuner.workloads.requests import Deadlines, Requests
from tuner.workloads.tasks import PartialMeasurements, Task, TaskContext
from tuner.workloads.workload import Workload

_HEALTH_INTERVAL_S = 0.05
_STOP_GRACE_S = 3
_DYING_S = 1  # A connection breaks a moment before the process that dropped it is gone.
_LEAST_RAM_MIB = 192
_TICK_S = 0.1
_PAUSE_S = 1
"""Far longer than a busy machine keeps a sleeping thread waiting."""


@dataclass(frozen=True)
class TrialRunner:
    """Runs one job's trials on the machine that it is on, which can be a Ray worker."""

    engine: EngineJob
    texts: Texts
    cards: Mapping[str, Card]
    deadlines: Deadlines
    logs_folder: Path
    listener: Listener

    def run(self, spec: TrialSpec, task: Task, pruner: Pruner | None = None) -> Trial:
        return _Attempt(self, spec, task, pruner).run()

    def saved_prefixes(self, spec: TrialSpec) -> SavedPrefixes | None:
        """Return where a trial finds and leaves its prefixes. A worker keeps no files."""
        if spec.worker or not self.engine.spec.cached_tokens:
            return None
        self._prefix_folder.mkdir(exist_ok=True)
        return self.engine.saved_prefixes(spec.params, self._prefix_folder)

    def discard_prefixes(self) -> None:
        shutil.rmtree(self._prefix_folder, ignore_errors=True)

    @property
    def _prefix_folder(self) -> Path:
        return self.logs_folder.absolute() / "prefixes"


class PauseWatch:
    """Notices when tune, the server or the whole machine stands still during a trial.

    It watches from a thread of its own, since the trial's thread may be waiting for an answer.
    """

    def __init__(self, server: ServerProcess) -> None:
        self.paused_s = 0.0
        """How far tune's clock has jumped in all, as after SIGSTOP, a suspend or a snapshot."""
        self.server_is_stopped = False
        self._server = server
        self._done = Event()
        self._thread = Thread(target=self._run, daemon=True)
        self._ticked_at = self._server_ran_at = time.time()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._tick()

    def _run(self) -> None:
        while not self._done.wait(_TICK_S):
            self._tick()

    def _tick(self) -> None:
        now = time.time()  # The monotonic clock stands still in a suspend.
        if (gap_s := now - self._ticked_at) > _PAUSE_S:
            self.paused_s += gap_s
        self._ticked_at = now
        if not self._server.is_stopped():
            self._server_ran_at = now
        elif now - self._server_ran_at > _PAUSE_S:
            self.server_is_stopped = True


class _Attempt:
    """One server, from its launch until its memory is free again."""

    def __init__(
        self, runner: TrialRunner, spec: TrialSpec, task: Task, pruner: Pruner | None
    ) -> None:
        self._runner = runner
        self._engine = runner.engine
        self._spec = spec
        self._task = task
        self._pruner = pruner
        gpus = runner.engine.manifest.hardware.gpus
        self._meters = [Meter(gpu, runner.cards.get(gpu.card or "")) for gpu in gpus]
        self._started = time.monotonic()
        self._progress = Progress(stage=Stage.LOAD)
        self._ready_s: float | None = None
        self._paused_in_load_s = 0.0
        self._findings = PartialMeasurements()
        self._log_path = trial_log_path(runner.logs_folder, spec.id)
        self._prefixes = runner.saved_prefixes(spec)

    def run(self) -> Trial:
        port = system.free_port()
        argv, env = self._engine.trial_launch(self._spec, port, self._prefixes)
        self._log_path.write_text(f"{log_heading(argv, self._spec.env)}\n", errors="replace")
        with (
            self._log_path.open("ab") as log,
            self._engine.build.launcher.start(argv, env, log) as server,
        ):
            with MemoryWatch(self._meters, server) as memory, PauseWatch(server) as pauses:
                address = Address(f"http://{system.LOOPBACK}:{port}")
                failure = self._run_task(address, server, memory, pauses)
            failure = self._spoiling_pause(pauses, failed=failure is not None) or failure
            crashed = failure and failure.status is Status.CRASHED
            exit_code = server.exit_code(wait_s=_DYING_S if crashed else 0)
            # A server that is stopped mid-request can hang in its shutdown.
            if grace_s := self._engine.CLEAN_UP_S or (0 if failure else _STOP_GRACE_S):
                server.ask_to_stop(grace_s)
        if holding := wait_for_release(self._meters, RELEASE_S):
            self._runner.listener.warn(
                f"GPU {holding[0]} holds more memory than before trial {self._spec.id}. "
                "Another program may have started on it."
            )
        if failure and failure.status in (Status.CRASHED, Status.TIMEOUT) and not failure.blame:
            symptom = Symptom(failure, exit_code, self._progress.stage, self._peaks())
            failure = self._engine.diagnose(symptom, self._spec.params, self._output())
        return self._trial(failure, memory, pauses)

    def _run_task(
        self, address: Address, server: ServerProcess, memory: MemoryWatch, pauses: PauseWatch
    ) -> Failure | None:
        """Wait for the server to load and run the task. Return the failure, if there is one."""

        def pulse(progress: Progress) -> None:
            self._pulse(progress, server, memory)
            paused_since_load = self._ready_s and pauses.paused_s > self._paused_in_load_s
            if pauses.server_is_stopped or paused_since_load:
                raise TrialAborted(Status.TIMEOUT, "paused")

        engine, deadlines = self._engine, self._runner.deadlines
        endpoint = engine_of(engine.manifest).connect(address, deadlines.base_s)
        try:
            while endpoint.health(timeout_s=1) != httpx.codes.OK:
                pulse(self._progress)
                if (waited_s := self._running_s(pauses)) > deadlines.load_s:
                    raise TrialAborted(Status.TIMEOUT, f"still loading after {waited_s:.0f} s")
                time.sleep(_HEALTH_INTERVAL_S)
            abilities = engine.check_load(self._spec, endpoint, self._output())
            requests = Requests(endpoint, deadlines, pulse)
            settings, texts = engine.manifest.request, self._runner.texts
            if settings.objective.generates:
                workload = Workload(requests, engine.spec, texts, abilities)
            else:
                workload = PoolingWorkload(requests, engine.spec, texts, settings)
            workload.check_ready()
            self._paused_in_load_s = pauses.paused_s
            self._ready_s = max(0.01, round(self._running_s(pauses), 2))
            session = TaskContext(
                workload=workload,
                settings=settings,
                phase=self._spec.phase,
                traits=engine.traits(self._spec.params),
                default_batch_tokens=engine.traits({}).batch_tokens,
                on_gpu=bool(self._meters),
                findings=self._findings,
                has_prefix=bool(engine.spec.cached_tokens),
                saved_prefixes=self._prefixes,
            )
            self._task.run(session)
        except TrialAborted as aborted:
            return aborted.failure
        finally:
            endpoint.close()
        return None

    def _pulse(self, progress: Progress, server: ServerProcess, memory: MemoryWatch) -> None:
        """Report progress, and end the trial on a dead server, short RAM or pruning."""
        self._progress = progress
        self._runner.listener.trial_running(self._spec, progress, self._peaks())
        if server.exit_code() is not None:
            raise TrialAborted(Status.CRASHED, "the server exited")
        if memory.available_ram_mib < _LEAST_RAM_MIB:
            cause = f"stopped with {memory.available_ram_mib} MiB of host RAM left"
            raise TrialAborted(
                Status.OOM, cause, shortage=Shortage(place="host"), blame=Blame.UNKNOWN
            )
        if self._pruner and (reason := self._pruner(progress)):
            raise TrialAborted(Status.PRUNED, reason)

    def _peaks(self) -> list[VramPeak]:
        return [meter.peak() for meter in self._meters]

    def _output(self) -> str:
        """Return the server's output so far: the log without its heading."""
        return read_trial_log(self._log_path).partition("\n")[2]

    def _running_s(self, pauses: PauseWatch) -> float:
        """Return the time since the attempt began, without pauses."""
        return max(0, time.monotonic() - self._started - pauses.paused_s)

    def _spoiling_pause(self, pauses: PauseWatch, *, failed: bool) -> Failure | None:
        """Return a failure if a pause spoilt this attempt. One in a successful load does not."""
        harmless_s = 0 if failed else self._paused_in_load_s
        if pauses.server_is_stopped:
            cause = "the server was stopped by a signal"
        elif pauses.paused_s > harmless_s:
            cause = f"tune or the machine was paused for {pauses.paused_s:.0f} s"
        else:
            return None
        return Failure(status=Status.TIMEOUT, cause=cause, blame=Blame.OUTSIDE)

    def _trial(self, failure: Failure | None, memory: MemoryWatch, pauses: PauseWatch) -> Trial:
        """Return the trial's record. A server that worked still fails if it broke a limit."""
        engine, output = self._engine, self._output()
        buffers = engine.read_buffers(output)
        logged = buffers.mib if self._ready_s and buffers.is_by_gpu else {}
        vram = []
        for meter in self._meters:
            logged_mib = logged.get(meter.gpu.device.logged_as, 0) if logged else None
            peak = meter.peak(logged_mib)
            vram.append(
                with_spill(peak, buffers.pinned_mib, logged_mib, engine.model.largest_tensor_mib)
            )
        if self._ready_s and not (failure and failure.status.failed):
            breach = engine.limits.breach(vram) or engine.limits.ram_breach(memory.ram_mib)
            failure = engine.audit(self._spec, output) or breach or failure
        return Trial(
            **dict(self._spec),
            **(dict(failure) if failure else {"status": Status.OK}),
            **dict(self._findings),
            stopped_at=self._progress if failure else None,
            boot_s=self._ready_s,
            duration_s=round(self._running_s(pauses), 2),
            vram=vram,
            buffers_mib={name: round(mib, 2) for name, mib in buffers.mib.items()},
            ram_mib=memory.ram_mib or None,
            other_cpu_cores=memory.other_cpu_cores,
            gpu_only=not self._spec.uses_cpu and buffers.weights_on != {HOST},
        )
