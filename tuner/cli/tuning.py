"""Runs tune and the commands that end as it does: demo, ladder, resume and show."""

from argparse import Namespace
from collections.abc import Mapping

from tuner.cli.display import progress_display
from tuner.cli.ladders import print_ladder
from tuner.cli.output import DONE, FAILED, print_error, print_json, print_paragraphs
from tuner.commands.demo import demo_request
from tuner.commands.ladder import LadderResult
from tuner.commands.resume import resume
from tuner.commands.show import show
from tuner.commands.tune import DryRun, TuneResult, dry_run, tune
from tuner.engines import served
from tuner.errors import BadInput
from tuner.preparation.baselines import no_model_error
from tuner.preparation.request import Request, RunningOptions, from_options
from tuner.report.baseline import reading_fields, reading_text
from tuner.report.conclusion import Conclusion, conclude
from tuner.report.phrases import hardware_lines, server_line
from tuner.report.quantizations import quantizations_of
from tuner.report.summary import conclusion_text, job_plan, job_summary, models_text
from tuner.store.config_run import ConfigRun
from tuner.store.results import results_of
from tuner.store.stored import StoredRun, read_warnings

_FOR_TUNING = {
    "trials": "--trials",
    "time_s": "--time",
    "ray": "--ray",
    "objective": "--objective",
    "cached_tokens": "--cached-tokens",
    "prompt_tokens": "--prompt-tokens",
    "max_ttft_s": "--max-ttft",
    "drafts": "--draft",
    "reference": "--reference",
}


def run_tune(arguments: Namespace, *, is_demo: bool = False) -> int:
    with progress_display() as display:
        request = from_options(Request, vars(arguments))
        _check_ladder_options(request, arguments)
        if not (is_demo or request.models or request.goal.baseline):
            raise no_model_error()
        if is_demo:
            request = demo_request(request, display)
        result = dry_run(request, display) if arguments.dry_run else tune(request, display)
    return _print(result, arguments)


def run_demo(arguments: Namespace) -> int:
    return run_tune(arguments, is_demo=True)


def run_ladder(arguments: Namespace) -> int:
    return run_tune(arguments)


def _check_ladder_options(request: Request, arguments: Namespace) -> None:
    """Raise BadInput for an option that would be ignored, with --ctx max or without it."""
    if request.ladder.min_tps and not request.ladder.is_asked_for:
        raise BadInput("--min-tps is a goal for the context's size.", "Add --ctx max.")
    given = [flag for name, flag in _FOR_TUNING.items() if getattr(arguments, name, None)]
    if request.ladder.seeks_largest_ctx and given:
        raise BadInput(
            f"{given[0]} does not apply to --ctx max, which fills one context after another.",
            f"Leave out {' and '.join(given)}, then tune at the context that it finds.",
        )


def run_resume(arguments: Namespace) -> int:
    with progress_display() as display:
        running = from_options(RunningOptions, vars(arguments))
        result = resume(arguments.run, running, display, arguments.more_trials)
    return _print(result, arguments)


def run_show(arguments: Namespace) -> int:
    return _print(show(arguments.run), arguments)


def _print(result: TuneResult | DryRun | LadderResult, arguments: Namespace) -> int:
    """Print a result, and return the exit status that it calls for."""
    if isinstance(result, LadderResult):
        return print_ladder(result.run, arguments)
    if arguments.json:
        print_json(_plan_fields(result) if isinstance(result, DryRun) else _run_fields(result))
    else:
        print_paragraphs(
            _plan_text(result) if isinstance(result, DryRun) else _run_text(result.run)
        )
    for failure in result.failures.values():
        print_error(failure, as_json=False)
    return FAILED if result.failures else DONE


def _run_fields(result: TuneResult) -> dict[str, object]:
    runs = result.run.runs
    rows = (results_of(run.manifest.jobs, run.current_trials(), run.finals()) for run in runs)
    return {
        "run": str(result.run.path.absolute()),
        "finals": [final.model_dump(mode="json") for run in runs for final in run.finals()],
        "withheld_env": sorted({name for run in runs for name in run.manifest.launch.withheld_env}),
        "failures": [
            {"model": name, "cause": failure.cause, "remedy": failure.remedy}
            for name, failure in result.failures.items()
        ],
        "skipped": result.run.manifest.skipped if isinstance(result.run, ConfigRun) else {},
        "rows": [row.model_dump(mode="json") for each in rows for row in each],
        "conclusions": [
            {
                "model": name,
                "verdict": each.verdict,
                "inconclusive": each.is_inconclusive,
                "reasons": each.reasons,
                "next": each.next_step.command,
            }
            for name, each in _conclusions(result.run).items()
        ],
        "quantizations": [group.fields() for run in runs for group in quantizations_of(run)],
        "warnings": read_warnings(result.run.path),
    }


def _conclusions(whole: StoredRun | ConfigRun) -> dict[str, Conclusion]:
    return {
        job.name: conclude(whole, run, job, final)
        for run in whole.runs
        for job in run.manifest.jobs
        if (final := run.final(job))
    }


def _run_text(whole: StoredRun | ConfigRun) -> list[str]:
    paragraphs, conclusions = [], _conclusions(whole)
    for run in whole.runs:
        for job in run.manifest.jobs:
            final = run.final(job)
            paragraphs += job_summary(run.manifest, job, run.trials_of(job), final)
            if final:
                paragraphs += conclusion_text(conclusions[job.name])
                paragraphs.append(served(final, run.manifest).printed())
    if isinstance(whole, ConfigRun):
        paragraphs += _skipped_text(whole.manifest.skipped)
    else:
        paragraphs += models_text(whole)
        if picks := [group.recommended for group in quantizations_of(whole) if group.recommended]:
            conclusions = {pick.job.name: conclusions[pick.job.name] for pick in picks}
    return paragraphs + list(dict.fromkeys(str(each.next_step) for each in conclusions.values()))


def _skipped_text(skipped: Mapping[str, str]) -> list[str]:
    return [f"{name} is left alone. {reason}" for name, reason in skipped.items()]


def _plan_fields(plan: DryRun) -> dict[str, object]:
    previews = [preview for job in plan.jobs for preview in job.previews]
    return {
        **plan.jobs[0].manifest.model_dump(mode="json", include={"server", "hardware"}),
        "jobs": [job.spec.model_dump(mode="json") for job in plan.jobs],
        "baselines": {
            job.spec.name: reading_fields(job.reading, job.manifest, job.spec)
            for job in plan.jobs
            if job.reading
        },
        "candidates": [p.model_dump(exclude={"reason"}) for p in previews if not p.reason],
        "ruled_out": [p.model_dump() for p in previews if p.reason],
        "advice": {job.spec.name: job.advice for job in plan.jobs if job.advice},
        "skipped": plan.skipped,
    }


def _plan_text(plan: DryRun) -> list[str]:
    paragraphs = []
    for job in plan.jobs:
        machine = "\n".join([server_line(job.manifest), *hardware_lines(job.manifest.hardware)])
        if machine not in paragraphs:
            paragraphs.append(machine)
        about, *candidates = job_plan(job.manifest, job.spec, job.model, job.previews)
        reading = [reading_text(job.reading, job.manifest, job.spec)] if job.reading else []
        paragraphs += [about, *reading, *candidates]
    return paragraphs + _skipped_text(plan.skipped)
