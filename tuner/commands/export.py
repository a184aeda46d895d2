"""tune export: write a stored run in another program's format."""

from dataclasses import replace
from pathlib import Path

from tuner.errors import BadInput
from tuner.exports import exporter
from tuner.exports.base import Export, ExportRequest, Source
from tuner.launches.config import Unmergeable
from tuner.launches.served import Serving
from tuner.services.write_back import stored_launcher, write_back
from tuner.store.config_run import ConfigRun, read_any_run
from tuner.store.output import existing_text


def export(request: ExportRequest) -> Export:
    if request.format != "systemd" and (request.user or request.run_as):
        raise BadInput("--user and --run-as are for --format systemd.", "Leave them out.")
    if request.drop_in and request.format not in ("systemd", "compose", "quadlet"):
        raise BadInput("--drop-in is for --format systemd, compose or quadlet.", "Leave it out.")
    if request.run_as and (request.user or request.drop_in):
        raise BadInput("--run-as is for a new system unit.", "Leave it out.")
    if isinstance(run := read_any_run(request.run), ConfigRun):
        if request.format == run.manifest.format and request.trial:
            raise BadInput(
                "Only FINAL is written back to a config.",
                "Export the trial with --format shell, and copy its flags.",
            )
        if request.format == run.manifest.format:
            return _written_back(run, request)
        request = replace(request, run=run.run_of(run.model_named(request.model)).path, model=None)
    try:
        return exporter(request.format).export(Source(request))
    except Unmergeable as reason:
        raise BadInput(
            f"{request.output} is left as it is, because {reason}.",
            "Correct it, or export without --output and paste the entry in.",
        ) from reason


def _written_back(run: ConfigRun, request: ExportRequest) -> Export:
    """Return the config in --output, or else the one that was tuned, with FINAL's flags in it."""
    if request.serving != Serving() or request.ctx:
        raise BadInput(
            "--host, --port, --api-key-file and --ctx do not apply to a config.",
            "Leave them out.",
        )
    exists = request.output and existing_text(request.output).strip()
    path = request.output if request.output and exists else Path(run.manifest.path)
    models = [run.model_named(request.model)] if request.model else run.manifest.models
    result = write_back(run, stored_launcher(run), path, models)
    cautions = [
        f"{model.name}: {note}"
        for model in models
        if model.name in result.written
        for note in Source(replace(request, run=run.run_of(model).path, model=None)).cautions()
    ]
    mode = path.stat().st_mode & 0o777  # A copy may hold the same keys.
    return Export(result.after, [*result.notes, *cautions], mode, merged=True, diff=result.diff)
