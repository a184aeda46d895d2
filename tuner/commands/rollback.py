"""tune rollback: take back the last deploy."""

from collections.abc import Iterable
from pathlib import Path

from tuner.errors import BadInput, TuneError
from tuner.progress import Listener
from tuner.records import Deployment
from tuner.services.deployment import Change, check_free_to_change, load_s, redacted_diffs
from tuner.services.edit_check import is_outdated
from tuner.services.install import File, Installation, is_ours, read_file
from tuner.services.systemctl import existing_service
from tuner.services.targets import config_rollback
from tuner.services.timer import NightlyJob
from tuner.store.config_run import ConfigRun, read_any_run
from tuner.store.files import read_record
from tuner.store.stored import StoredRun


def rollback(path: Path, listener: Listener, *, all_steps: bool = False) -> Change:
    """Undo one step: restore the previous config or drop-in, else remove the drop-in or units."""
    run = read_any_run(path)
    if not (record := read_record(run.deployment, Deployment)):
        raise BadInput(f"{path} has not been deployed.", "Give the run that tune deploy was given.")
    service = existing_service(record.unit, user=record.user)
    installation = Installation.of(run, service, Path(record.unit_dir))
    check_free_to_change(installation)
    changes: list[Change] = []
    if not (all_steps and is_ours(installation.unit)):  # Then there is no command to go back to.
        changes += filter(None, [_restore_earlier(run, installation, listener, all_steps)])
    if all_steps or not changes:
        changes += filter(None, [_remove_units(installation)])
    if not changes:
        raise BadInput(
            f"{service.name} is as it was before tune.", "There is nothing to roll back."
        )
    return Change(
        service,
        [diff for change in changes for diff in change.differences],
        [file for change in changes for file in change.files],
        " ".join(change.outcome for change in changes),
    )


def _restore_earlier(
    run: StoredRun | ConfigRun, installation: Installation, listener: Listener, all_steps: bool
) -> Change | None:
    """Give the service its previous config or drop-in, or its own command. None if it has that."""
    service = installation.service
    previous = None if all_steps or is_outdated(installation) else read_file(installation.previous)
    if isinstance(run, ConfigRun) and (update := config_rollback(installation, run)):
        files, shown = update.files, update.diffs
        listener.warn(f"The config that this replaces is kept as {installation.undone_config}.")
    elif is_ours(installation.drop_in):
        files = _removal(installation.overlay_paths)
        if previous:
            files = {installation.drop_in: previous, installation.previous: None}
        shown = redacted_diffs(installation, files)
    else:
        return None
    running = service.settled_state().should_be_running
    listener.say("\n\n".join(shown))
    try:
        installation.switch(files, load_s(run), listener, start=running)
    except TuneError as error:
        if isinstance(run, ConfigRun):
            raise
        way_on = f"{service.name}'s own command must work first, so edit it."
        if previous:
            way_on = (
                f"With --all, rollback passes this step and goes to {service.name}'s own command."
            )
        raise TuneError(error.cause, f"{error.remedy} {way_on}") from error
    outcome = "has answered a request" if running else "is still stopped"
    return Change(service, shown, list(files), f"{service.name} is rolled back, and {outcome}.")


def _remove_units(installation: Installation) -> Change | None:
    """Remove all that tune wrote: the nightly job, and perhaps the service's own unit."""
    service, nightly = installation.service, NightlyJob(installation)
    if not (files := _removal([installation.unit, *nightly.paths, *installation.overlay_paths])):
        return None
    shown = redacted_diffs(installation, files)
    for unit in (nightly.timer, nightly.recovery, service):
        if installation.folder / unit.name in files:
            unit.do("disable")
            unit.do("stop")
    installation.write(files)
    return Change(service, shown, list(files), f"Removed {', '.join(path.name for path in files)}.")


def _removal(paths: Iterable[Path]) -> dict[Path, File | None]:
    return dict.fromkeys(filter(is_ours, paths))
