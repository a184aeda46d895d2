"""A finished run, as text and as JSON."""

from collections.abc import Mapping

from tuner.cli.output import terminal_columns
from tuner.commands.tune import TuneResult
from tuner.engines import served
from tuner.report.builds import BuildsComparison
from tuner.report.conclusion import Conclusion, conclude
from tuner.report.quantizations import quantizations_of
from tuner.report.summary import conclusion_text, job_summary, models_text
from tuner.store.builds_run import BuildsRun
from tuner.store.config_run import ConfigRun
from tuner.store.index import AnyRun
from tuner.store.results import results_of
from tuner.store.stored import StoredRun, read_warnings


def run_fields(result: TuneResult) -> dict[str, object]:
    whole, runs = result.run, result.run.runs
    rows = (results_of(run.manifest.jobs, run.current_trials(), run.finals()) for run in runs)
    compared = whole.manifest.compared if isinstance(whole, BuildsRun) else []
    return {
        "run": str(whole.path.absolute()),
        "finals": [final.model_dump(mode="json") for run in runs for final in run.finals()],
        "withheld_env": sorted({name for run in runs for name in run.manifest.launch.withheld_env}),
        "failures": [
            {"model": name, "cause": failure.cause, "remedy": failure.remedy}
            for name, failure in result.failures.items()
        ],
        "skipped": whole.manifest.skipped if isinstance(whole, ConfigRun) else {},
        "rows": [row.model_dump(mode="json") for each in rows for row in each],
        "conclusions": [
            {
                "model": name,
                "verdict": each.verdict,
                "inconclusive": each.is_inconclusive,
                "reasons": each.reasons,
                "next": each.next_step.command,
            }
            for run in runs
            for name, each in _conclusions(whole, run).items()
        ],
        "quantizations": [group.fields() for run in runs for group in quantizations_of(run)],
        "builds": [build.model_dump(mode="json") for build in compared],
        "warnings": read_warnings(whole.path),
    }


def run_text(whole: AnyRun) -> list[str]:
    paragraphs, next_steps = [], dict[str, str]()
    for run in whole.runs:
        conclusions = _conclusions(whole, run)
        next_steps |= {name: str(each.next_step) for name, each in conclusions.items()}
        paragraphs += [f"== {run.path.name} =="] if isinstance(whole, BuildsRun) else []
        for job in run.manifest.jobs:
            final = run.final(job)
            paragraphs += job_summary(run.manifest, job, run.trials_of(job), final)
            if final:
                paragraphs += conclusion_text(conclusions[job.name])
                paragraphs.append(served(final, run.manifest).printed(terminal_columns()))
    if isinstance(whole, BuildsRun) and whole.manifest.compared:
        return [*paragraphs, "== Which build ==", *BuildsComparison(whole).paragraphs()]
    if isinstance(whole, ConfigRun):
        paragraphs += skipped_text(whole.manifest.skipped)
    elif isinstance(whole, StoredRun):
        paragraphs += models_text(whole)
        if picks := [group.recommended for group in quantizations_of(whole) if group.recommended]:
            next_steps = {pick.job.name: next_steps[pick.job.name] for pick in picks}
    return paragraphs + list(dict.fromkeys(next_steps.values()))


def skipped_text(skipped: Mapping[str, str]) -> list[str]:
    return [f"{name} is left alone. {reason}" for name, reason in skipped.items()]


def _conclusions(whole: AnyRun, run: StoredRun) -> dict[str, Conclusion]:
    """Return the conclusion of each of a run's jobs. A build's run stands by itself."""
    finals = ((job, run.final(job)) for job in run.manifest.jobs)
    within = run if isinstance(whole, BuildsRun) else whole
    return {job.name: conclude(within, run, job, final) for job, final in finals if final}
