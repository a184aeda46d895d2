"""What deploying, rolling back and the nightly job share: their checks, files and records."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import tuner
from tuner import system
from tuner.accounts import Account, account_of, acting_as, is_root, owner_of, unprivileged_owner
from tuner.engines import engine_of, served
from tuner.engines.base import Engine
from tuner.errors import BadInput, TuneError
from tuner.launcher import capture
from tuner.launches.address import access_settings
from tuner.preparation.changes import model_has_changed, server_has_changed
from tuner.progress import Listener
from tuner.records import Deployment, Final, JobSpec, Server
from tuner.records.secrets import without_variables
from tuner.services.edit_check import check_files, was_edited
from tuner.services.install import File, Installation, differences, is_ours, read_file
from tuner.services.overlay import Overlay, tuned_part, without_secrets
from tuner.services.pause import check_can_pause
from tuner.services.systemctl import Service
from tuner.services.timer import NightlyJob, tune_command
from tuner.services.units import drop_in, environment_file
from tuner.store.config_run import ConfigRun
from tuner.store.files import read_record, write_record
from tuner.store.stored import StoredRun
from tuner.workloads.requests import Deadlines

UnitSettings = dict[str, list[str]]
_LINGERING = Path("/var/lib/systemd/linger")


@dataclass(frozen=True)
class Change:
    """The result of a deploy or a rollback, or what a dry run would change."""

    service: Service
    differences: list[str]
    """The diffs of the files, with any secret hidden."""
    files: list[Path]
    outcome: str


def check_deployable(run: StoredRun, job: JobSpec, final: Final) -> None:
    """Raise BadInput unless FINAL, its model and its server are as they were measured.

    On a GPU, FINAL must also have been validated at full context.
    """
    trials, retune = (
        run.trials_of_final(final),
        "Measure it as it is now, with tune retune --force.",
    )
    launch = served(final, run.manifest)
    if not trials or any(
        (trial.command, without_variables(trial.env, launch.withheld))
        != (final.command, launch.env)
        for trial in trials
    ):
        raise BadInput(
            f"FINAL's command in {run.path} is not the one that its trials measured.",
            "Undo the edit. To change a flag, tune again with it after --.",
        )
    engine = engine_of(run.manifest)
    if model_has_changed(engine, job):
        raise BadInput(f"{job.path} has changed since FINAL was measured.", retune)
    server, program = run.manifest.server, launch.measured[0]
    if (trials[0].build, program) != (server.fingerprint, server.command[0]):
        # FINAL is from a round in which another model failed, so the manifest is of an older build.
        server = Server(command=[program], version="", fingerprint=trials[0].build)
    if server_has_changed(engine, server):
        raise BadInput(f"{program} has changed since FINAL was measured.", retune)
    if run.manifest.hardware.gpus and not final.validated_ctx:
        raise BadInput(
            "FINAL was not validated at full context, so a long prompt could bring it down.",
            "tune retune --force validates it.",
        )


def overlay_files(installation: Installation, overlay: Overlay) -> dict[Path, File | None]:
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


def is_outdated(installation: Installation) -> bool:
    """Return True if the drop-in may not give what the owner's unit now asks for.

    An older tune wrote no check, and made the drop-in private if it had copied a secret into it.
    """
    if not is_ours(installation.drop_in) or installation.check_script.exists():
        return was_edited(installation)
    units = (installation.without_our_drop_in(), installation.in_effect())
    theirs, ours = (access_settings(unit.command, installation.engine.SERVING) for unit in units)
    return (
        installation.drop_in.stat().st_mode & 0o777 == 0o600 or not theirs.items() <= ours.items()
    )


def keeps_its_command(run: StoredRun | ConfigRun, installation: Installation) -> bool:
    """Return False if the owner has edited what FINAL replaces, such as the model or a flag."""
    record = read_record(run.deployment, Deployment)
    if not (record and record.replaces and record.unit == installation.service.name):
        return True
    return record.replaces == _replaced(run, installation)


def check_owner_kept_the_command(run: StoredRun | ConfigRun, installation: Installation) -> None:
    """Raise TuneError if deploying FINAL would undo an edit of the owner's."""
    if not keeps_its_command(run, installation):
        service = installation.service
        restart = system.shell_line(service.argv("restart", service.name))
        raise TuneError(
            f"{service.name}'s server, model, flags or variables have been edited since FINAL was "
            "deployed. From its next start it runs as it is written, without FINAL.",
            f"To tune that, run {restart}, then tune --baseline {service.name} --stop-unit "
            f"{service.name}, and deploy the new run with --nightly. "
            f"To go back to FINAL, deploy {run.path} again.",
        )


def _replaced(run: StoredRun | ConfigRun, installation: Installation) -> str | None:
    """Return a hash of what a drop-in replaces. A config is edited in place, and has none."""
    if isinstance(run, ConfigRun):
        return None
    return tuned_part(installation.engine, installation.without_our_drop_in())


def record_deployment(
    run: StoredRun | ConfigRun, installation: Installation, model: str, round_number: int
) -> None:
    service, folder = installation.service, str(installation.folder)
    record = Deployment(
        unit=service.name,
        user=service.user,
        unit_dir=folder,
        model=model,
        round=round_number,
        replaces=_replaced(run, installation),
    )
    with acting_as(unprivileged_owner(run.path)):
        write_record(run.deployment, record)


def load_s(run: StoredRun | ConfigRun) -> float:
    """Return how long a server of any of the run's models may take to answer."""
    return max(_load_s(engine_of(e.manifest), job) for e in run.runs for job in e.manifest.jobs)


def _load_s(engine: Engine, job: JobSpec) -> float:
    """Return the time for one model. One that has gone will fail quickly."""
    try:
        return Deadlines(model_bytes=engine.read_model(Path(job.path)).size_bytes).load_s
    except BadInput:
        return Deadlines().load_s


def redacted_diffs(installation: Installation, files: dict[Path, File | None]) -> list[str]:
    """Return the diffs of `files` with secrets hidden, led by ExecStart if there is no drop-in."""
    shown = list(differences(files))
    if not installation.service.state().exists:
        return shown
    unit = installation.in_effect()
    if not installation.drop_in.exists():
        shown.insert(
            0, f"{installation.service.name} has:\nExecStart={unit.settings['ExecStart'][-1]}"
        )
    for each in (unit, installation.without_our_drop_in()):
        shown = [without_secrets(text, each, installation.engine.SERVING) for text in shown]
    return shown


def check_free_to_change(installation: Installation) -> None:
    """Raise BadInput if the unit's folder is not writable, or the nightly job is running."""
    installation.check_writable()
    if (job := NightlyJob(installation).job).state().active == "activating":
        raise BadInput(f"{job.name} is at work on this service.", "Wait for it, or stop it.")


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
