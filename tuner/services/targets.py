"""What a deploy changes in a service that exists: its command, or the config that it serves."""

import os
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import BadInput
from tuner.launches.served import ServedCommand, Serving
from tuner.preparation.configs import read_config
from tuner.progress import Listener
from tuner.records import ConfigModel, Deployment
from tuner.services.deployment import check_deployable, redacted_diffs
from tuner.services.edit_check import check_files, is_outdated
from tuner.services.install import File, Installation, read_file
from tuner.services.overlay import Overlay, build_of, overlay_for
from tuner.services.units import drop_in, environment_file
from tuner.services.write_back import WriteBack, write_back
from tuner.store.config_run import ConfigRun
from tuner.store.files import read_record
from tuner.store.stored import StoredRun

EVERY_MODEL = "*"


@dataclass(frozen=True)
class Update:
    """The files that put FINAL into a service, and their diffs with any secret hidden."""

    files: dict[Path, File | None]
    diffs: list[str]
    model: str
    round: int
    launch: ServedCommand | None = None
    """What the service's process must then be running, unless it serves a config."""


def update_for(
    installation: Installation,
    run: StoredRun | ConfigRun,
    model: str | None,
    ctx: int | None,
    serving: Serving,
    listener: Listener,
) -> Update:
    """Return the update of an existing service to the FINAL that `model` and `ctx` select."""
    if isinstance(run, ConfigRun):
        return _config_update(installation, run, model or EVERY_MODEL, serving, listener)
    job, final = run.chosen(model, ctx)
    check_deployable(run, job, final)
    overlay = overlay_for(installation, run, job, final, serving)
    for note in overlay.notes:
        listener.warn(note)
    files = _overlay_files(installation, overlay)
    diffs = redacted_diffs(installation, files)
    return Update(files, diffs, final.model, final.round, overlay.running)


def has_newer_final(run: StoredRun | ConfigRun) -> bool:
    """Return True if FINAL is newer than the last one deployed. A rollback does not count."""
    record = read_record(run.deployment, Deployment)
    return bool(record and _rounds(run, record.model) > record.round)


def config_rollback(installation: Installation, run: ConfigRun) -> Update | None:
    """Return the update that restores the config from before the last deploy, if there is one."""
    if not (previous := read_file(installation.previous_config)):
        return None
    path = _served_config(installation, run)
    current = read_file(path)
    assert current
    diff = WriteBack(path, current.text, previous.text, [], []).diff
    backup = {
        installation.previous_config: None,
        installation.undone_config: File(current.text, 0o600),
    }
    return Update(
        {path: File(previous.text, current.mode, current.owner), **backup}, [diff], EVERY_MODEL, 0
    )


def _overlay_files(installation: Installation, overlay: Overlay) -> dict[Path, File | None]:
    """Return the drop-in and its check, and a backup of the current drop-in if that differs.

    A drop-in from before the owner's last edit is not kept, since it could revive a revoked key.
    """
    secrets = installation.secrets if overlay.secrets else None
    text = drop_in(overlay.launch, overlay.unit.prefixes, installation.check_unit.name, secrets)
    passed_on = overlay.passed_on(installation.engine)
    files = {
        installation.secrets: File(environment_file(overlay.secrets), 0o600) if secrets else None,
        **check_files(installation, overlay.unit.env_files, passed_on),
        installation.set_aside: None,
    }
    if is_outdated(installation):
        files[installation.previous] = None
    elif (old := read_file(installation.drop_in)) and old.text != text:
        files[installation.previous] = old
    files[installation.drop_in] = File(text)
    return files


def _config_update(
    installation: Installation, run: ConfigRun, model: str, serving: Serving, listener: Listener
) -> Update:
    if serving != Serving():
        raise BadInput(
            f"{installation.service.name} keeps its own address and keys.",
            "Leave out --host, --port and --api-key-file.",
        )
    path = _served_config(installation, run)
    models = [each for each in _models(run, model) if _is_deployable(run.run_of(each), listener)]
    result = write_back(run, installation.in_effect().command, path, models)
    for note in result.notes:
        listener.warn(note)
    current, files = read_file(path), dict[Path, File | None]()
    if current and result.after != result.before:
        files[installation.previous_config] = File(result.before, 0o600)
        files[path] = File(result.after, current.mode, current.owner)
    return Update(files, [result.diff] if files else [], model, _rounds(run, model))


def _models(run: ConfigRun, name: str) -> list[ConfigModel]:
    return run.manifest.models if name == EVERY_MODEL else [run.model_named(name)]


def _rounds(run: StoredRun | ConfigRun, model: str) -> int:
    """Return a number that grows whenever the model, or any model, gets a new FINAL."""
    finals = (final for each in run.runs for final in each.finals())
    return sum(final.round for final in finals if model in (final.model, EVERY_MODEL))


def _is_deployable(run: StoredRun, listener: Listener) -> bool:
    try:
        check_deployable(run, *run.chosen(None))
    except BadInput as error:
        listener.warn(f"{run.manifest.jobs[0].name} is left as it is. {error}")
        return False
    return True


def _served_config(installation: Installation, run: ConfigRun) -> Path:
    """Return the config that the unit serves. Raise BadInput unless it is the run's.

    The path is the unit's own, since the run folder may belong to a less trusted user.
    """
    name, command = installation.service.name, installation.in_effect().command
    if not (own := next((each for each in run.runs if each.finals()), None)):
        raise BadInput(f"{run.path} has no FINAL.", "Finish it with tune resume.")
    config = read_config(
        installation.engine, command, lambda: build_of(own, own.finals()[0], command.env).options
    )
    if not config or os.path.realpath(config.path) != os.path.realpath(run.manifest.path):
        raise BadInput(
            f"{name} does not serve {run.manifest.path}, whose models this run tuned.",
            "Give --unit the service of llama-swap or the router. To give one model a unit of its "
            f"own, deploy its folder in {run.path}.",
        )
    return Path(os.path.realpath(config.path))
