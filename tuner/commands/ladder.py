"""tune ladder: measure each model at each context."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tuner.execution.run import ActiveRun, JobScheduler, resumable
from tuner.execution.start import new_run
from tuner.preparation.baselines import Baseline
from tuner.preparation.request import Request
from tuner.progress import Listener
from tuner.records import JobSpec, Status, Trial
from tuner.report.advice import explain_failure
from tuner.report.page import write_report
from tuner.search.budget import DEPTH_EXPONENT
from tuner.search.executor import Executor
from tuner.search.job import TuningJob
from tuner.search.ladder import failed_rung, measure_rung, rung_row
from tuner.search.largest import at_context, next_context
from tuner.store.folder import RunFolder
from tuner.store.stored import StoredRun


@dataclass(frozen=True)
class LadderResult:
    """The folder that holds a ladder's rows."""

    run: StoredRun


def ladder(request: Request, baseline: Baseline, listener: Listener) -> LadderResult:
    with new_run(request, baseline, listener) as (run, jobs, _):
        return measure_rungs(run, jobs)


def measure_rungs(run: ActiveRun, jobs: Sequence[TuningJob]) -> LadderResult:
    """Save a row for each job, which is one model at one context, or seek each one's largest."""
    folder = run.folder
    with resumable(run):
        if folder.manifest.request.seeks_largest_ctx:
            for job in jobs:
                _seek_largest(run, job)
        else:
            _measure(run, jobs)
        write_report(folder.path, run.listener)
    return LadderResult(folder)


def _seek_largest(run: ActiveRun, job: TuningJob) -> None:
    folder, model = run.folder, job.spec.model_name

    def trials() -> list[Trial]:
        rungs = (each for each in folder.manifest.jobs if each.model_name == model)
        return [trial for rung in rungs for trial in folder.trials_of(rung)]

    while ctx := next_context(job, folder.rungs(), trials()):
        rung = at_context(job, ctx, trials())
        folder.add_job(rung.spec, like=job.spec)
        _measure(run, [rung])
    folder.settle(model)


def _measure(run: ActiveRun, jobs: Sequence[TuningJob]) -> None:
    folder = run.folder

    def measure_and_save(job: TuningJob, executor: Executor) -> None:
        trial, final = measure_rung(job, executor)
        if final:
            folder.finish(job.spec, final)
        if trial:
            folder.add_rung(rung_row(job, trial))
            return
        failed = [each.status for each in executor.trials if each.status.failed]
        cause = str(explain_failure(job, executor.finished(), folder.logs))
        folder.add_rung(failed_rung(job.spec, failed[-1] if failed else Status.OOM, cause))

    JobScheduler(run, expected_s=partial(_expected_s, folder)).run_jobs(jobs, measure_and_save)


def _expected_s(folder: RunFolder, job: JobSpec) -> float:
    """Estimate a rung's duration from the most similar finished rung, with its prefill scaled."""
    timed = [(each, folder.trials_of(each, 1)) for each in folder.manifest.jobs]
    known = [(each, trials) for each, trials in timed if trials and trials[-1].samples]
    if not known:
        return math.inf
    nearest, trials = min(
        known, key=lambda k: (k[0].path != job.path, abs(math.log(k[0].ctx / job.ctx)))
    )
    growth: float = (job.ctx / nearest.ctx) ** (1 + DEPTH_EXPONENT)
    prefill_s = sum(trial.full_context.ttft_s for trial in trials if trial.full_context)
    return sum(trial.duration_s for trial in trials) + (growth - 1) * prefill_s
