"""Who the nightly job runs as, and whether they have the rights that it needs and no more."""

import os
import re
import sys
from pathlib import Path

import tuner
from tuner import system
from tuner.accounts import Account, account_of, acting_as, is_root, owner_of
from tuner.errors import BadInput
from tuner.launchers.process import capture
from tuner.progress import Listener
from tuner.services.install import is_ours
from tuner.services.pause import check_can_pause
from tuner.services.systemctl import Service
from tuner.services.timer import NightlyJob, tune_command
from tuner.store.config_run import ConfigRun
from tuner.store.stored import StoredRun

UnitSettings = dict[str, list[str]]
_LINGERING = Path("/var/lib/systemd/linger")


def check_nightly_can_run(
    run: StoredRun | ConfigRun, nightly: NightlyJob, settings: UnitSettings, listener: Listener
) -> None:
    service = nightly.installation.service
    for path in nightly.paths:
        if path.exists() and not is_ours(path):
            raise BadInput(f"{path} is there, and is not tune's.", "Rename or remove it.")
    check_can_pause(service)
    if service.user:
        return
    check_gives_no_rights(run, service, settings)
    _check_tune_is_trusted(run, listener)
    if is_root():
        account = _account(service, settings)
        _check_reachable(run, service, account if account.uid else None)


def check_gives_no_rights(
    run: StoredRun | ConfigRun, service: Service, settings: UnitSettings
) -> None:
    """Raise BadInput if a system service has rights that the user who retunes it lacks.

    Whoever can write FINAL chooses what the service runs.
    """
    account = _account(service, settings)
    if (owner := owner_of(run.path)).uid not in (0, account.uid):
        chown = system.shell_line(["chown", "-R", account.name, str(run.path)])
        raise BadInput(
            f"{service.name} runs as {account.name}, but {run.path} belongs to {owner.name}.",
            f"Tuning runs as the service's user, so first do: {chown}",
        )
    if account.uid and re.match(r"""["']?[-@:]*[+!]""", settings["ExecStart"][-1]):
        raise BadInput(
            f"The + or ! in {service.name}'s ExecStart would let {account.name} run a program "
            "as root, by editing FINAL.",
            "Remove that prefix, or the unit's User.",
        )


def warn_unless_lingering(service: Service, listener: Listener) -> None:
    """Warn if a user's units run only while the user is logged in."""
    if service.user and not (_LINGERING / (name := account_of(str(os.getuid())).name)).exists():
        listener.warn(
            f"{name}'s services and timers run only while {name} is logged in. "
            f"To keep them running, do: {system.shell_line(['loginctl', 'enable-linger', name])}"
        )


def give_run_to_service_user(
    run: StoredRun | ConfigRun, service: Service, settings: UnitSettings, listener: Listener
) -> None:
    """Make a system service's user the owner of the run folder, since retunes run as that user."""
    if service.user or owner_of(run.path).uid == (account := _account(service, settings)).uid:
        return
    # The folder itself goes last, so that its new owner cannot slip a link in meanwhile.
    for path in [*sorted(run.path.rglob("*"), reverse=True), run.path.resolve()]:
        os.lchown(path, account.uid, account.gid)
    listener.say(f"{run.path} now belongs to {account.name}, as whom it is retuned.")


def _account(service: Service, settings: UnitSettings) -> Account:
    """Return the account that the service runs as. Raise BadInput if it has DynamicUser."""
    if settings.get("DynamicUser", ["no"])[-1].lower() in ("yes", "true", "on", "1"):
        raise BadInput(
            f"{service.name} has DynamicUser, so no user can own its run from night to night.",
            "Give the unit a User.",
        )
    return account_of(service.resolved(settings.get("User", ["root"])[-1]))


def _check_tune_is_trusted(run: StoredRun | ConfigRun, listener: Listener) -> None:
    """Refuse a tune that is installed in the run folder, and warn if root does not own it."""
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


def _check_reachable(run: StoredRun | ConfigRun, service: Service, account: Account | None) -> None:
    """Raise BadInput unless the account can reach the run folder and run tune."""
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
