"""tune: find the fastest flags for each model, or with --dry-run, show what would be tried."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tuner.commands.ladder import LadderResult, ladder
from tuner.engines.base import Plan
from tuner.errors import TuneError
from tuner.execution.builds import inspect_builds, tune_builds
from tuner.execution.configs import inspect_config, tune_config
from tuner.execution.run import cluster, exclusive_hardware, tune_models
from tuner.execution.start import jobs_of, new_run
from tuner.gpu.occupancy import check_cpu, check_gpus_idle
from tuner.preparation.baselines import ConfigBaseline, read_baseline
from tuner.preparation.environment import Inspection, inspect_request
from tuner.preparation.options import BaselineReading
from tuner.preparation.request import Request, RunningOptions
from tuner.progress import Listener
from tuner.records import JobSpec, Label, Ladder, Manifest, Preview
from tuner.report.advice import memory_advice
from tuner.report.page import write_report
from tuner.search import DEFAULT_TRIALS
from tuner.search.candidates import Candidates, baseline_plan, skip_reason
from tuner.search.job import TuningJob
from tuner.search.ladder import first_plan, rung_label
from tuner.search.largest import at_context, next_context
from tuner.search.ranking import Ranking
from tuner.search.sampler import Chooser
from tuner.store.index import AnyRun, read_whole


@dataclass(frozen=True)
class TuneResult:
    """A finished run, and the failures of its jobs."""

    run: AnyRun
    failures: Mapping[str, TuneError]
    """The error of each job that has no FINAL, by the job's name."""


@dataclass(frozen=True)
class JobPlan:
    """What one job would try."""

    manifest: Manifest
    spec: JobSpec
    model: str
    """A description of the model."""
    reading: BaselineReading | None
    previews: list[Preview]
    advice: str | None
    """What to do, if no configuration fits."""


@dataclass(frozen=True)
class DryRun:
    """The plan that --dry-run shows."""

    jobs: list[JobPlan]
    skipped: Mapping[str, str]
    """Why each entry of a config would be left alone, by its name."""

    @property
    def failures(self) -> dict[str, TuneError]:
        """The jobs that nothing should fit. A ladder fails only if that is every rung."""
        if self.jobs[0].manifest.is_ladder and not all(job.advice for job in self.jobs):
            return {}
        return {
            job.spec.name: TuneError(f"No configuration of {job.spec.name} should fit.", job.advice)
            for job in self.jobs
            if job.advice
        }


def tune(request: Request, listener: Listener) -> TuneResult | LadderResult:
    if isinstance(baseline := read_baseline(request, listener), ConfigBaseline):
        path, failures = tune_config(request, baseline, listener)
        return TuneResult(read_whole(path), failures)
    if request.hardware.other_servers:
        path, failures = tune_builds(request, baseline, listener)
        return TuneResult(read_whole(path), failures)
    if request.ladder.is_asked_for:
        return ladder(request, baseline, listener)
    with new_run(request, baseline, listener) as (run, jobs, deadline):
        failures = tune_models(run, jobs, deadline)
        write_report(run.folder.path, listener)
        return TuneResult(run.folder, failures)


def dry_run(request: Request, listener: Listener) -> DryRun:
    """Plan a run, without starting a server or writing a file."""
    if isinstance(baseline := read_baseline(request, listener), ConfigBaseline):
        inspections, skipped = inspect_config(request, baseline, listener)
    elif request.hardware.other_servers:
        inspections, skipped = inspect_builds(request, baseline, listener), {}
    else:
        inspections, skipped = [inspect_request(request, baseline, listener)], {}
    plans = [plan for each in inspections for plan in _plans(each, request.running, listener)]
    return DryRun(plans, skipped)


def _plans(inspection: Inspection, running: RunningOptions, listener: Listener) -> list[JobPlan]:
    options, environment, manifest = inspection
    if running.ray:
        running = replace(running, allow_busy=True)
        with (
            cluster(running.ray, listener),
            exclusive_hardware(environment, manifest, running, listener) as pool,
        ):
            jobs = jobs_of(inspection, pool, listener)
    else:
        check_gpus_idle(manifest.hardware.gpus, environment.cards, listener, allow_busy=True)
        check_cpu(listener)
        jobs = jobs_of(inspection, None, listener)
    if faulty := next((job for job in jobs if job.space.baseline_fault), None):
        fault = faulty.space.baseline_fault
        listener.warn(f"The baseline of {faulty.spec.name} cannot start: it {fault}.")
    plans = []
    for job in map(_first_rung, jobs) if manifest.request.seeks_largest_ctx else jobs:
        previews, model = _previews(job), job.engine.model.description
        advice = memory_advice(job, []) if all(preview.reason for preview in previews) else None
        plans.append(JobPlan(manifest, job.spec, model, options.reading, previews, advice))
    return plans


def _first_rung(job: TuningJob) -> TuningJob:
    ctx = next_context(job, Ladder(min_tps=job.settings.min_tps), [])
    return at_context(job, ctx or job.spec.ctx, [])


def _previews(job: TuningJob) -> list[Preview]:
    """Return what the search would try if each trial went as expected, and what is too large."""
    if job.spec.rung_of and not job.settings.trials:
        placed = first_plan(job)
        return [_preview(job, placed, rung_label(job, placed))]
    engine, ranking = job.engine, Ranking(job, [])
    candidates = Candidates(ranking, engine.planner([]).fit())
    baseline = baseline_plan(job, candidates.planner)
    start = baseline or candidates.planner.place(job.space.defaults)
    chosen = [start] if start.worth_a_trial else []
    for _ in range(min(job.settings.trials, DEFAULT_TRIALS)):
        must_try = job.settings.trials > DEFAULT_TRIALS
        plan = Chooser(ranking, candidates, chosen).next_trial(must_try=must_try)
        if not isinstance(plan, Plan):
            break
        chosen.append(plan)
    near = (*candidates.openings(start.choices), *candidates.around(start.choices))
    # Of the plans that need the same memory, the first has the fewest other changes.
    too_large = {
        (p.limit, p.excess_mib): p for p in reversed((start, *near)) if not p.worth_a_trial
    }
    return [
        _preview(job, plan, Label.BASELINE if plan is baseline else engine.label(plan))
        for plan in (*chosen, *reversed(too_large.values()))
    ]


def _preview(job: TuningJob, plan: Plan, label: str) -> Preview:
    engine, reason = job.engine, skip_reason(job, plan, [])
    if plan.excess_mib and not reason:
        reason = f"is {plan.excess_mib} MiB over the limit on {plan.limit}: close enough to try"
    return Preview(
        model=job.spec.name,
        label=label,
        params=engine.saved_params(plan.params),
        command=engine.command(plan.params),
        env=engine.env(plan.params),
        predicted_vram_mib=plan.predicted_vram_mib,
        predicted_ram_mib=round(plan.estimate.host),
        reason=reason,
    )
