"""The executors of a real run, which save every trial in the run folder."""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from threading import Thread

from tuner.errors import Halted
from tuner.execution.pool import WorkerLost, WorkerPool
from tuner.execution.retry import run_with_retries
from tuner.execution.trial import TrialRunner
from tuner.records import Blame, Phase, Status, Trial, TrialSpec, Worker
from tuner.search import budget
from tuner.search.executor import Executor, TrialRequest, WorkerFaults
from tuner.search.job import TuningJob
from tuner.search.ranking import Ranking
from tuner.store.files import log_heading, trial_log_path
from tuner.store.folder import RunFolder

_DEATHS_TO_BLAME_A_TRIAL = 2


@dataclass(frozen=True)
class TimeShare:
    """One job's part of the run's time."""

    seconds: float = math.inf
    """The job's share of --time."""
    later_s: float | None = None
    """How long a ladder expects all its remaining rungs to take."""


class _RecordingExecutor(Executor):
    """The base of both executors: it keeps the job's deadline, and reads trials from the folder."""

    def __init__(
        self, job: TuningJob, runner: TrialRunner, folder: RunFolder, share: TimeShare
    ) -> None:
        self.job = job
        self.listener = runner.listener
        self._runner = runner
        self._folder = folder
        self._deadline = time.monotonic() + share.seconds
        self._ladder_ends = None if share.later_s is None else time.monotonic() + share.later_s
        self.budget_s = share.seconds + budget.elapsed_s(self.finished())

    def finished(self) -> Sequence[Trial]:
        return self._folder.trials_of(self.job.spec, self.job.engine.manifest.round)

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _expected_s(self, phase: Phase) -> float:
        """Return how long the rest of the job should take at most, for the display."""
        expected_s = budget.remaining_s(self.job, self.trials, phase, len(self.workers()))
        if self._ladder_ends is not None:
            expected_s = max(0, self._ladder_ends - time.monotonic())
        return min(self.seconds_left(), expected_s or math.inf)

    def _announce(self, trial: Trial) -> None:
        """Report a trial, and the leader's median trial: its latest may have been unlucky."""
        job, trials = self.job, self.trials
        leader = Ranking(job, trials).leader
        alike = [t for t in trials if leader and t.samples and job.is_same(t, leader)]
        alike.sort(key=lambda each: each.score(job.settings.objective))
        self.listener.trial_finished(trial, alike[len(alike) // 2] if alike else None)


class LocalExecutor(_RecordingExecutor):
    """Runs one trial at a time, inside `wait`, so that a signal interrupts the trial itself."""

    def __init__(
        self, job: TuningJob, runner: TrialRunner, folder: RunFolder, share: TimeShare
    ) -> None:
        super().__init__(job, runner, folder, share)
        self._started: list[tuple[TrialSpec, TrialRequest]] = []

    def workers(self) -> list[Worker]:
        return [Worker()]

    def running(self) -> list[TrialSpec]:
        return [spec for spec, _ in self._started]

    def start(self, request: TrialRequest, worker: Worker) -> int:
        spec = self.specify(request, self._folder.next_trial_id(), worker)
        self._started.append((spec, request))
        return spec.id

    def wait(self) -> Trial:
        spec, request = self._started.pop()
        self.listener.trial_started(spec, self._expected_s(spec.phase))
        attempt = partial(self._runner.run, spec, request.task, request.pruner)
        with self._folder.in_flight(spec):
            trial = run_with_retries(self._runner, spec, self.forgiven_failures(request), attempt)
            self._folder.add(trial)
        self._announce(trial)
        return trial


@dataclass(frozen=True)
class _ActiveTrial:
    """A trial that is running on a worker."""

    spec: TrialSpec
    request: TrialRequest
    forgiven: set[Blame]
    worker: Worker
    lost_on: tuple[Worker, ...] = ()
    """The workers that were lost while they ran it."""


class PoolExecutor(_RecordingExecutor):
    """Runs trials side by side on some of a pool's workers, and survives the loss of a worker."""

    def __init__(
        self,
        job: TuningJob,
        runner: TrialRunner,
        folder: RunFolder,
        share: TimeShare,
        pool: WorkerPool,
        workers: list[Worker],
    ) -> None:
        super().__init__(job, runner, folder, share)
        self._pool = pool
        self._workers = workers
        self._active: dict[int, _ActiveTrial] = {}
        self._ended: SimpleQueue[tuple[int, Trial | BaseException]] = SimpleQueue()
        self._take_workers_if_none()

    def workers(self) -> list[Worker]:
        return list(self._workers)

    def running(self) -> list[TrialSpec]:
        return [active.spec for active in self._active.values()]

    def start(self, request: TrialRequest, worker: Worker) -> int:
        spec = self.specify(request, self._folder.next_trial_id(), worker)
        self._launch(_ActiveTrial(spec, request, self.forgiven_failures(request), worker))
        return spec.id

    def wait(self) -> Trial:
        while True:
            trial_id, outcome = self._ended.get()
            active = self._active.pop(trial_id)
            trial = (
                self._after_loss(active, outcome) if isinstance(outcome, WorkerLost) else outcome
            )
            if isinstance(trial, BaseException):
                raise trial
            if trial:
                self._folder.add(trial)
                self._announce(trial)
                if trial.id in WorkerFaults(self.finished()).void:
                    self._drop(active.worker, "fails even at what has worked")
                self._take_workers_if_none()
                return trial

    def _launch(self, active: _ActiveTrial) -> None:
        spec, pool, expected_s = active.spec, self._pool, self._expected_s(active.spec.phase)
        attempt = partial(pool.run, active.worker, self._runner, spec, active.request)

        def run_in_turn() -> None:
            try:
                with (
                    pool.turn(active.worker, whole_host=spec.uses_cpu),
                    self._in_flight_mark(active),
                ):
                    self.listener.trial_started(spec, expected_s)
                    trial = run_with_retries(self._runner, spec, active.forgiven, attempt)
                if not self._has_host_to_itself(active):
                    # tune's other trials on the host cannot be told from other programs.
                    trial = trial.model_copy(update={"other_cpu_cores": None})
                self._ended.put((spec.id, trial))
            except BaseException as error:  # `wait` raises it again.
                self._ended.put((spec.id, error))

        self._active[spec.id] = active
        Thread(target=run_in_turn, daemon=True).start()

    def _has_host_to_itself(self, active: _ActiveTrial) -> bool:
        return active.spec.uses_cpu or not self._pool.shares_host(active.worker)

    def _in_flight_mark(self, active: _ActiveTrial) -> contextlib.AbstractContextManager[None]:
        """Mark the trial as in flight, if it would be to blame should the driver's host die."""
        if self._has_host_to_itself(active) and active.worker.host == self._pool.home:
            return self._folder.in_flight(active.spec)
        return contextlib.nullcontext()

    def _after_loss(self, active: _ActiveTrial, loss: WorkerLost) -> Trial | None:
        """Run the trial again elsewhere, or fail it if it looks set to take down every worker."""
        spec = active.spec
        self.listener.trial_lost(spec)
        self._drop(active.worker, str(loss))
        lost_on = (*active.lost_on, active.worker) if loss.mid_trial else active.lost_on
        if len(lost_on) >= _DEATHS_TO_BLAME_A_TRIAL:
            cause = f"the workers {' and '.join(str(w.name) for w in lost_on)} died while it ran"
            log = f"{log_heading(spec.command, spec.env)}\ntune: {cause}\n"
            trial_log_path(self._folder.logs, spec.id).write_text(log, encoding="utf-8")
            return Trial(**dict(spec), status=Status.CRASHED, cause=cause)
        self._take_workers_if_none()
        # The workers on the same host are probably lost as well.
        choices = [*self.free_for(spec), *self._workers]
        worker = min(choices, key=lambda each: each.host == active.worker.host)
        moved = spec.model_copy(update={"worker": worker.name})
        self._launch(replace(active, spec=moved, worker=worker, lost_on=lost_on))
        return None

    def _take_workers_if_none(self) -> None:
        """Take more from the pool. This waits, if every other worker is with another job."""
        self._workers = self._workers or self._pool.take()
        if not self._workers:
            raise Halted("Every worker has been lost.", "Check ray status, or leave out --ray.")

    def _drop(self, worker: Worker, why: str) -> None:
        self._workers = [each for each in self._workers if each != worker]
        self._pool.drop(worker, why)
