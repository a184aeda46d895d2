"""Making a run the service user's, so that the nightly job can tune without root."""

import os
import sys
from pathlib import Path

import tuner
from tuner import system
from tuner.accounts import Account, account_of, acting_as, is_root, owner_of
from tuner.errors import BadInput
from tuner.process import capture
from tuner.progress import Listener
from tuner.services.install import is_ours
from tuner.services.systemctl import Service
from tuner.services.timer import NightlyJob, tune_command
from tuner.store.stored import StoredRun

Settings = dict[str, list[str]]


def check_nightly_can_run(
    run: StoredRun, nightly: NightlyJob, settings: Settings, listener: Listener
) -> None:
    service = nightly.installation.service
    for path in nightly.paths:
        if path.exists() and not is_ours(path):
            raise BadInput(f"{path} is there, and is not tune's.", "Rename or remove it.")
    if service.user:
        return
    account = _account(service, settings)
    if (owner := owner_of(run.path)).uid not in (0, account.uid):
        chown = system.shell_line(["chown", "-R", account.name, str(run.path)])
        raise BadInput(
            f"{service.name} runs as {account.name}, but {run.path} belongs to {owner.name}.",
            f"Tuning runs as the service's user, so first do: {chown}",
        )
    _check_tune_is_trusted(run, listener)
    if is_root():
        _check_reachable(run, service, account if account.uid else None)


def hand_over(run: StoredRun, service: Service, settings: Settings, listener: Listener) -> None:
    if service.user or owner_of(run.path).uid == (account := _account(service, settings)).uid:
        return
    # The folder itself goes last, so that its new owner cannot slip a link in meanwhile.
    for path in [*sorted(run.path.rglob("*"), reverse=True), run.path.resolve()]:
        os.lchown(path, account.uid, account.gid)
    listener.say(f"{run.path} now belongs to {account.name}, as whom it is retuned.")


def _account(service: Service, settings: Settings) -> Account:
    if settings.get("DynamicUser", ["no"])[-1].lower() in ("yes", "true", "on", "1"):
        raise BadInput(
            f"{service.name} has DynamicUser, so no user can own its run from night to night.",
            "Give the unit a User.",
        )
    return account_of(service.resolved(settings.get("User", ["root"])[-1]))


def _check_tune_is_trusted(run: StoredRun, listener: Listener) -> None:
    for place in (Path(sys.prefix).resolve(), Path(tuner.__file__).resolve().parent):
        if place.is_relative_to(run.path.resolve()):
            raise BadInput(
                f"tune is installed inside {run.path}, from which root may run nothing.",
                "Install it elsewhere, such as in /opt/tune.",
            )
        if (owner := owner_of(place)).uid:
            listener.warn(
                f"Root will run tune every night from {place}, which {owner.name} can change. "
                "An installation that root owns is safer."
            )


def _check_reachable(run: StoredRun, service: Service, account: Account | None) -> None:
    name = account.name if account else "root"
    with acting_as(account):
        reachable = os.access(run.path.resolve().parent, os.X_OK, effective_ids=True)
    if not reachable:
        raise BadInput(f"{name} cannot reach {run.path}.", "Move it, such as to /var/lib/tune.")
    if capture([*tune_command(service), "--version"], {}, 60, account)[0] != 0:
        raise BadInput(
            f"{name} cannot run tune from {sys.prefix}.",
            "Install it in a virtual environment that every user can read, such as /opt/tune.",
        )
