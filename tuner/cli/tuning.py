"""Runs tune and the commands that end as it does: demo, ladder, resume and show."""

from argparse import Namespace

from tuner.cli.display import progress_display
from tuner.cli.ladders import print_ladder
from tuner.cli.output import DONE, FAILED, print_error, print_json, print_paragraphs
from tuner.cli.results import run_fields, run_text, skipped_text
from tuner.commands.demo import demo_request
from tuner.commands.ladder import LadderResult
from tuner.commands.resume import resume
from tuner.commands.show import show
from tuner.commands.tune import DryRun, TuneResult, dry_run, tune
from tuner.errors import BadInput
from tuner.preparation.baselines import no_model_error
from tuner.preparation.request import Request, RunningOptions, from_options
from tuner.report.baseline import reading_fields, reading_text
from tuner.report.phrases import hardware_lines, server_line
from tuner.report.summary import job_plan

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
        print_json(_plan_fields(result) if isinstance(result, DryRun) else run_fields(result))
    else:
        print_paragraphs(_plan_text(result) if isinstance(result, DryRun) else run_text(result.run))
    for failure in result.failures.values():
        print_error(failure, as_json=False)
    return FAILED if result.failures else DONE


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
    return paragraphs + skipped_text(plan.skipped)
