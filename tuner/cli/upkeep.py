"""Runs tune export, retune, deploy, rollback and nightly, and prints their results."""

from argparse import Namespace
from collections.abc import Mapping

from tuner.cli.display import PlainDisplay, progress_display
from tuner.cli.output import (
    DONE,
    STATUS_OF_VERDICT,
    note,
    print_data,
    print_json,
    print_paragraphs,
    save,
    terminal_columns,
)
from tuner.commands import nightly
from tuner.commands.deploy import DeployRequest, deploy
from tuner.commands.export import export
from tuner.commands.retune import RetuneRequest, retune
from tuner.commands.rollback import rollback
from tuner.engines import served
from tuner.errors import BadInput
from tuner.exports.base import ExportRequest
from tuner.preparation.request import from_options
from tuner.records import RetuneResult, RetuneVerdict
from tuner.report.phrases import retune_summary
from tuner.services.deployment import Change
from tuner.services.install import Installation
from tuner.services.systemctl import Service
from tuner.services.timer import NightlyJob
from tuner.store.config_run import read_any_run


def run_export(arguments: Namespace) -> int:
    exported = export(from_options(ExportRequest, vars(arguments)))
    content = exported.content.encode() if isinstance(exported.content, str) else exported.content
    fields: Mapping[str, object] = {"text": exported.content}
    if arguments.output:
        fields = save(arguments.output, content, exported.mode, merged=exported.merged)
    if exported.diff and arguments.output and not arguments.json:
        print_paragraphs([exported.diff])
    for text in exported.notes:
        note(text)
    if arguments.json:
        diff = {} if exported.diff is None else {"diff": exported.diff}
        print_json({"format": arguments.format, **fields, **diff, "notes": exported.notes})
    elif not arguments.output:
        print_data(content)
    return DONE


def run_retune(arguments: Namespace) -> int:
    with progress_display() as display:
        result = retune(from_options(RetuneRequest, vars(arguments)), display)
    if arguments.json:
        run = str(arguments.run.absolute())
        print_json({"verdict": result.verdict, "run": run, **_retune_fields(result)})
    else:
        runs = read_any_run(arguments.run).runs
        manifests = {job.name: run.manifest for run in runs for job in run.manifest.jobs}
        stale = (RetuneVerdict.UNCHANGED, RetuneVerdict.FAILED)
        new = [final for final in result.finals if result.verdicts[final.model] not in stale]
        commands = [
            served(final, manifests[final.model]).printed(terminal_columns()) for final in new
        ]
        print_paragraphs(["\n".join(retune_summary(result)), *commands])
    return STATUS_OF_VERDICT.get(result.verdict, DONE)


def run_deploy(arguments: Namespace) -> int:
    if not arguments.nightly and (arguments.at or arguments.idle_s or arguments.time_s):
        raise BadInput("--at, --idle and --time are for the nightly job.", "Add --nightly.")
    request = from_options(DeployRequest, vars(arguments))
    change = deploy(request, PlainDisplay())
    return _print_change(change, as_json=arguments.json, made=not request.dry_run)


def run_rollback(arguments: Namespace) -> int:
    change = rollback(arguments.run, PlainDisplay(), all_steps=arguments.all)
    return _print_change(change, as_json=arguments.json)


def run_nightly(arguments: Namespace) -> int:
    stored = read_any_run(arguments.run)
    service = Service(arguments.unit, arguments.user)
    job = NightlyJob(Installation.of(stored, service, arguments.unit_dir))
    try:
        if arguments.step == "pause":
            if reason := nightly.pause(stored, job, arguments.idle_s or DeployRequest.idle_s):
                print_paragraphs([reason])
        elif arguments.step == "retune":
            nightly.retune_if_due(stored, job, arguments.time_s)
        elif summary := nightly.finish(stored, job):
            print_paragraphs([summary.text])
            return STATUS_OF_VERDICT.get(summary.verdict, DONE)
    except KeyboardInterrupt as interrupt:  # After a timeout, systemd fails the job itself.
        print_paragraphs([f"{nightly.interrupted(job, arguments.step)} {interrupt}".strip()])
    return DONE


def _print_change(change: Change, *, as_json: bool, made: bool = True) -> int:
    """Print the outcome, and the diffs of a dry run. A real change shows its diffs beforehand."""
    if as_json:
        unit = {"unit": change.service.name, "user": change.service.user, "changed": made}
        print_json(
            {**unit, "files": list(map(str, change.files)), "diff": "\n".join(change.differences)}
        )
    else:
        print_paragraphs([change.outcome] if made else [*change.differences, change.outcome])
    return DONE


def _retune_fields(result: RetuneResult) -> dict[str, object]:
    failures = [
        {"model": model, "cause": cause, "remedy": remedy}
        for model, (cause, remedy) in result.failures.items()
    ]
    return result.model_dump(mode="json") | {"failures": failures}
