"""A stored run in another program's format."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuner.accounts import owner_of
from tuner.errors import BadInput
from tuner.exports.preset import preset
from tuner.exports.served import Export, Served, Serving, served
from tuner.exports.sheets import csv_text, trial_rows
from tuner.exports.shell import shell_script
from tuner.exports.swap import llama_swap
from tuner.exports.systemd import service_unit
from tuner.llamacpp.fingerprints import is_unchanged
from tuner.records import Final, Job
from tuner.services.install import Installation
from tuner.services.systemctl import existing_service
from tuner.store.stored import StoredRun, read_run
from tuner.workflows.overlaying import build_of, exposure_notes, overlay_for


@dataclass(frozen=True)
class ExportRequest:
    run: Path
    format: str
    model: str | None = None
    ctx: int | None = None
    serving: Serving = field(default_factory=Serving)
    user: bool = False
    run_as: str | None = None
    drop_in: str | None = None


def export(request: ExportRequest) -> Export:
    run = read_run(request.run)
    if request.format in ("csv", "optuna"):
        return _trials(run, request)
    job, final = run.chosen(request.model, request.ctx)
    launch = served(final, run.manifest.launch, request.serving)
    made = _launch(run, job, final, launch, request)
    notes = list(made.notes)
    if not is_unchanged(run.manifest.server):
        notes.append("The server has changed since FINAL was measured. Run tune retune first.")
    if run.manifest.hardware.gpus and not final.validated_ctx:
        notes.append(
            "FINAL was NOT validated at full context: a long prompt may run out of memory."
        )
    if not (request.drop_in or request.format == "llama-swap"):
        notes += exposure_notes(launch)
    return replace(made, notes=notes)


def _launch(
    run: StoredRun, job: Job, final: Final, launch: Served, request: ExportRequest
) -> Export:
    match request.format:
        case "shell":
            return shell_script(final, launch)
        case "json":
            fields = {"argv": launch.argv, "unset_env": list(launch.unset)}
            return Export(json.dumps(final.model_dump(mode="json") | fields, indent=2) + "\n")
        case "preset":
            build = build_of(run, final)
            return preset(final, launch, build.server.command, build.options)
        case "llama-swap":
            return llama_swap(final, launch)
    if request.drop_in:
        installation = Installation.of(existing_service(request.drop_in, user=request.user), None)
        overlay = overlay_for(installation, run, job, final, request.serving)
        notes = [f"Save it as {installation.drop_in}.", *overlay.notes]
        notes += ["It repeats the unit's key, so keep it private."] * overlay.holds_a_key
        return Export(overlay.text, notes, private=overlay.holds_a_key)
    run_as = None if request.user else request.run_as or owner_of(run.path).name
    return Export(service_unit(final, launch, run_as=run_as))


def _trials(run: StoredRun, request: ExportRequest) -> Export:
    model = (
        run.job_named(request.model, request.ctx).model if request.model or request.ctx else None
    )
    if not (trials := [trial for trial in run.trials if model in (None, trial.model)]):
        raise BadInput(f"{run.path} has no trials yet.", "Carry on with tune resume.")
    if request.format == "csv":
        return Export(csv_text(trial_rows(trials)))
    from tuner.exports.study import optuna_database

    return Export(optuna_database(trials, run.manifest.request.objective))
