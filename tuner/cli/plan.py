"""Printing a dry run."""

from tuner.cli import exits
from tuner.cli.output import complain, print_json, print_paragraphs
from tuner.errors import TuneError
from tuner.report.phrases import hardware_lines, server_line
from tuner.report.plan import job_plan
from tuner.workflows.dry_run import DryRun


def print_plan(plan: DryRun, *, as_json: bool) -> int:
    """Returns the exit status."""
    if as_json:
        print_json(_as_json(plan))
    else:
        print_paragraphs(_as_text(plan))
    for model, advice in plan.advice.items():
        complain(TuneError(f"No configuration of {model} should fit.", advice), as_json=False)
    return exits.FAILED if plan.advice else exits.DONE


def _as_json(plan: DryRun) -> dict[str, object]:
    return {
        **plan.manifest.model_dump(mode="json", include={"server", "hardware", "jobs"}),
        "candidates": [p.model_dump(exclude={"reason"}) for p in plan.previews if not p.reason],
        "ruled_out": [p.model_dump() for p in plan.previews if p.reason],
        "advice": plan.advice,
    }


def _as_text(plan: DryRun) -> list[str]:
    manifest = plan.manifest
    paragraphs = ["\n".join([server_line(manifest), *hardware_lines(manifest.hardware)])]
    for job in manifest.jobs:
        previews = [preview for preview in plan.previews if preview.model == job.model]
        paragraphs += job_plan(manifest, job, plan.models[job.model], previews)
    return paragraphs
