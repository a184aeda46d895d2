"""Running the jobs of a run: claiming the hardware, and giving each an executor and its time."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import Halted, RpcUnavailable, TuneError
from tuner.execution.executors import LocalExecutor, PoolExecutor, TimeShare
from tuner.execution.pool import PoolClosed, WorkerPool
from tuner.execution.ray_cluster import LOCAL, connected
from tuner.execution.trial import TrialRunner
from tuner.gpu.occupancy import check_cpu, check_gpus_idle, claim_gpus
from tuner.preparation.environment import Environment
from tuner.preparation.options import check_runs_on_ray
from tuner.preparation.request import RunningOptions
from tuner.progress import Listener
from tuner.records import Final, JobSpec, Manifest, Probe, Trial, Worker, Yardstick
from tuner.report.advice import explain_failure
from tuner.report.page import write_report
from tuner.search.confirm import choose_final, final_record
from tuner.search.divergence import job_of_file, take_predictions
from tuner.search.executor import Executor
from tuner.search.job import TuningJob
from tuner.search.loop import search
from tuner.store.folder import RunFolder, command_line_for
from tuner.store.index import remember
from tuner.workloads.requests import Deadlines

Work = Callable[[TuningJob, Executor], None]


@dataclass(frozen=True)
class ActiveRun:
    """A run whose folder is locked, and whose hardware is claimed."""

    environment: Environment
    folder: RunFolder
    listener: Listener
    pool: WorkerPool | None = None
    whole: Path | None = None
    """The folder of the config's run that this is part of, which is the one to resume."""


def tune_job(job: TuningJob, executor: Executor) -> Final | None:
    """Search, then validate and confirm the winner. Return None if nothing works."""
    search(job, executor)
    outcome = choose_final(job, executor)
    return final_record(job, outcome, executor.trials) if outcome else None


def tune_models(run: ActiveRun, jobs: Sequence[TuningJob], deadline: float) -> dict[str, TuneError]:
    """Tune each job, sharing out the time until `deadline`. Return the failures by job."""
    failures = {}

    def tune_and_save(job: TuningJob, executor: Executor) -> None:
        if final := tune_job(job, executor):
            run.folder.finish(job.spec, final)
        else:
            failures[job.spec.name] = explain_failure(job, executor.finished(), run.folder.logs)

    with resumable(run):
        run.folder.write_results()
        for job in jobs:
            _measure_divergence(run, job)
        JobScheduler(run, deadline).run_jobs(jobs, tune_and_save)
    return failures


def _measure_divergence(run: ActiveRun, job: TuningJob) -> None:
    """Compare a job's file with its yardstick, unless the run has done so already."""

    def predictions(file: JobSpec | Yardstick, against: Probe | None) -> Trial | None:
        if not (done := run.folder.predictions_of(file)) or done.lacked_memory:
            run.listener.say(f"Reading the predictions of {file.name}")
            with JobScheduler(run).alone(job_of_file(job, file)) as executor:
                take_predictions(executor, against)
        return run.folder.predictions_of(file)

    if yardstick := job.spec.yardstick:
        recorded = predictions(yardstick, None)
        if recorded and recorded.probe and yardstick.fingerprint != job.spec.fingerprint:
            predictions(job.spec, recorded.probe)


def cluster(address: str | None, listener: Listener) -> contextlib.AbstractContextManager[None]:
    """Return a context in which Ray is connected, if there is an address."""
    if not address:
        return contextlib.nullcontext()
    listener.say(f"{'Starting' if address == LOCAL else 'Joining'} Ray, and checking its workers.")
    return connected(address)


@contextlib.contextmanager
def exclusive_hardware(
    environment: Environment, manifest: Manifest, running: RunningOptions, listener: Listener
) -> Iterator[WorkerPool | None]:
    """Claim the GPUs. With --ray, whose `cluster` must have been entered, yield its workers."""
    gpus = manifest.hardware.gpus
    check_runs_on_ray(environment.engine, running.ray)
    with claim_gpus(gpus, listener, allow_busy=running.allow_busy):
        check_gpus_idle(gpus, environment.cards, listener, allow_busy=running.allow_busy)
        if not running.ray:
            check_cpu(listener)
            yield None
            return
    from tuner.execution.ray_driver import worker_pool

    # The claim has been released, since each worker makes its own.
    with worker_pool(running.ray, environment, manifest, listener, running.allow_busy) as pool:
        yield pool


@contextlib.contextmanager
def resumable(run: ActiveRun) -> Iterator[None]:
    """Leave a report if the block is stopped, and say in its error how to carry on."""
    folder = run.folder
    command = command_line_for(
        "retune" if folder.retuning.exists() else "resume", run.whole or folder.path
    )
    if run.pool:
        command += f" --ray {run.pool.address}"
    remember(run.whole or folder.path)
    run.listener.run_started(folder.path, command)
    try:
        yield
    except OSError as error:
        raise TuneError(
            f"The run stopped: {error}.",
            f"Its finished trials are kept. Mend that, then carry on with {command}",
        ) from error
    except (KeyboardInterrupt, TuneError) as error:
        with contextlib.suppress(OSError):  # What stopped the run matters more.
            write_report(folder.path, run.listener)
        if not isinstance(error, Halted | RpcUnavailable):
            raise
        raise TuneError(
            error.cause, f"{error.remedy} The finished trials are kept. Carry on with {command}"
        ) from error


@dataclass(frozen=True)
class JobScheduler:
    """Gives each job an executor and a share of the time: in turn, or side by side on a pool."""

    run: ActiveRun
    deadline: float = math.inf
    expected_s: Callable[[JobSpec], float] | None = None
    """How long a job should take, if the display is to show the time left for all of them."""

    def run_jobs(self, jobs: Sequence[TuningJob], work: Work) -> None:
        if self.run.pool:
            self._side_by_side(jobs, work, self.run.pool)
            return
        for position, job in enumerate(jobs):
            share = self._begin(jobs[position:], at_once=1)
            with self.alone(job, share) as executor:
                work(job, executor)

    @contextlib.contextmanager
    def alone(self, job: TuningJob, share: TimeShare | None = None) -> Iterator[Executor]:
        """Yield an executor that runs a job's trials on this machine, one at a time."""
        runner = self._runner(job)
        try:
            yield LocalExecutor(job, runner, self.run.folder, share or TimeShare())
        finally:
            runner.discard_prefixes()

    def _side_by_side(self, jobs: Sequence[TuningJob], work: Work, pool: WorkerPool) -> None:
        """Give each job workers of its own, so that it has the fewest to calibrate."""
        for job in jobs:
            if job.settings.trials or not self.run.folder.manifest.is_ladder:
                planner = job.engine.planner([])  # An engine can fit only to GPUs that are idle.
                planner.default_placement()
                planner.fit()

        def work_with(job: TuningJob, share: TimeShare, workers: list[Worker]) -> None:
            try:
                executor = PoolExecutor(
                    job, self._runner(job), self.run.folder, share, pool, workers
                )
                work(job, executor)
                pool.give_back(executor.workers())
            except BaseException:
                pool.close()
                raise

        begun: list[Future[None]] = []
        with ThreadPoolExecutor(len(jobs)) as threads:
            try:
                for position, job in enumerate(jobs):
                    # Two jobs that took turns at one CPU would each count on all of the time.
                    by_host = job.engine.planner([]).place(job.space.defaults).uses_cpu
                    workers = pool.take(among=len(jobs) - position, by_host=by_host)
                    share = self._begin(jobs[position:], max(1, len(pool.groups(by_host=by_host))))
                    begun.append(threads.submit(work_with, job, share, workers))
                wait(begun, return_when=FIRST_EXCEPTION)
            except PoolClosed:
                pass
            finally:
                pool.close()
        for error in (each.exception() for each in begun):
            if error and not isinstance(error, PoolClosed):
                raise error

    def _begin(self, left: Sequence[TuningJob], at_once: int) -> TimeShare:
        """Announce the first of the jobs that are left, and return its share of the time."""
        self.run.listener.job_started(left[0].engine.manifest, left[0].spec)
        seconds = (self.deadline - time.monotonic()) / math.ceil(len(left) / at_once)
        if not self.expected_s:
            return TimeShare(seconds)
        each_s = [self.expected_s(job.spec) for job in left]
        return TimeShare(seconds, max(sum(each_s) / at_once, *each_s))

    def _runner(self, job: TuningJob) -> TrialRunner:
        folder, cards, engine = self.run.folder, self.run.environment.cards, job.engine
        deadlines = Deadlines(model_bytes=engine.model.size_bytes, compile_s=engine.COMPILE_S)
        return TrialRunner(engine, folder.texts, cards, deadlines, folder.logs, self.run.listener)
