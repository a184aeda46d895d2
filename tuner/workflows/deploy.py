"""Putting FINAL into service, and taking it out again."""

from dataclasses import dataclass, field
from pathlib import Path

from tuner import system
from tuner.accounts import account_of, acting_as, lesser_owner, owner_of
from tuner.errors import BadInput
from tuner.exports.served import Serving, served
from tuner.exports.systemd import service_unit
from tuner.launches.unit import service_settings
from tuner.llamacpp.fingerprints import fingerprint, is_unchanged
from tuner.llamacpp.model import read_model
from tuner.progress import Listener
from tuner.records import Deployment, Final, Job
from tuner.services.install import File, Installation, differences, is_ours, read_file
from tuner.services.overlay import without_keys
from tuner.services.systemctl import Service, existing_service, find_service
from tuner.services.timer import NightlyJob, Schedule, check_calendar
from tuner.store.files import read_record, write_record
from tuner.store.stored import StoredRun, read_run
from tuner.workflows.handover import check_nightly_can_run, hand_over
from tuner.workflows.overlaying import exposure_notes, overlay_for
from tuner.workflows.retune import check_retunable
from tuner.workloads.requests import Deadlines

_LEAST_CAP_S = 600


@dataclass(frozen=True)
class DeployRequest:
    run: Path
    unit: str
    model: str | None = None
    ctx: int | None = None
    serving: Serving = field(default_factory=Serving)
    user: bool = False
    run_as: str | None = None
    unit_dir: Path | None = None
    nightly: bool = False
    at: str = "03:00"
    idle_s: float = 60
    time_s: float | None = None
    dry_run: bool = False


@dataclass(frozen=True)
class Change:
    service: Service
    differences: list[str]
    """With any key hidden."""
    files: list[Path]
    outcome: str


def deploy(request: DeployRequest, listener: Listener) -> Change:
    run = read_run(request.run.absolute())
    job, final = run.chosen(request.model, request.ctx)
    check_deployable(run, job, final)
    installation = Installation.of(find_service(request.unit, user=request.user), request.unit_dir)
    service, nightly = installation.service, NightlyJob(installation)
    if service.state().exists:
        files, enable = overlay_files(installation, run, job, final, request.serving, listener), []
        settings = installation.in_effect().settings
        if request.run_as and [request.run_as] != settings.get("User", ["root"])[-1:]:
            raise BadInput(f"{service.name} exists, and keeps its user.", "Leave out --run-as.")
    else:
        text = _new_unit(run, final, request, installation, listener)
        files, enable, settings = {installation.unit: File(text)}, [service], service_settings(text)
    if request.nightly:
        check_calendar(request.at)
        check_retunable(run)
        check_nightly_can_run(run, nightly, settings, listener)
        files |= nightly.files(run.path, _schedule(run, request), settings, load_s(job))
        enable += [nightly.recovery, nightly.timer]
    shown = _shown(installation, files)
    if request.dry_run:
        return Change(service, shown, list(files), "This was a dry run: nothing has changed.")
    _check_free_to_change(installation)
    listener.say("\n\n".join([*shown, f"Restarting {service.name}."]))
    installation.switch(files, load_s(job), start=True, enable=enable)
    record_deployment(run, installation, final)
    outcome = f"{service.name} runs FINAL, and has answered a request."
    if request.nightly:
        hand_over(run, service, settings, listener)
        start = system.shell_line(["systemctl", *service.scope, "start", nightly.job.name])
        outcome += f"\nIt is retuned at {request.at}. After an upgrade, do so at once with: {start}"
    return Change(service, shown, list(files), outcome)


def rollback(path: Path, listener: Listener) -> Change:
    """Each time, one step back: the drop-in before, then none, then no unit if we made it."""
    run = read_run(path)
    if not (record := read_record(run.deployment, Deployment)):
        raise BadInput(f"{path} has not been deployed.", "Give the run that tune deploy was given.")
    installation = Installation(
        existing_service(record.unit, user=record.user), Path(record.unit_dir)
    )
    service = installation.service
    _check_free_to_change(installation)
    if not is_ours(installation.drop_in):
        return _remove(installation)
    files = {installation.drop_in: read_file(installation.previous), installation.previous: None}
    shown, running = _shown(installation, files), service.state().is_wanted
    listener.say("\n\n".join(shown))
    installation.switch(files, max(map(load_s, run.manifest.jobs)), start=running)
    outcome = "has answered a request" if running else "is still stopped"
    return Change(service, shown, list(files), f"{service.name} is rolled back, and {outcome}.")


def check_deployable(run: StoredRun, job: Job, final: Final) -> None:
    boots, retune = run.boots_of(final), "Measure it as it is now, with tune retune --force."
    if not boots or any((b.command, b.env) != (final.command, final.env) for b in boots):
        raise BadInput(
            f"FINAL's command in {run.path} is not the one that its trials measured.",
            "Undo the edit. To change a flag, tune again with it after --.",
        )
    if read_model(Path(job.path)).fingerprint != job.fingerprint:
        raise BadInput(f"{job.path} has changed since FINAL was measured.", retune)
    server = run.manifest.server
    as_recorded = boots[0].build == server.fingerprint and final.command[0] == server.command[0]
    if not (is_unchanged(server) if as_recorded else boots[0].build == fingerprint(final.command)):
        raise BadInput(f"{final.command[0]} has changed since FINAL was measured.", retune)
    if run.manifest.hardware.gpus and not final.validated_ctx:
        raise BadInput(
            "FINAL was not validated at full context, so a long prompt could bring it down.",
            "tune retune --force validates it.",
        )


def overlay_files(
    installation: Installation,
    run: StoredRun,
    job: Job,
    final: Final,
    serving: Serving,
    listener: Listener,
) -> dict[Path, File | None]:
    overlay = overlay_for(installation, run, job, final, serving)
    for note in overlay.notes:
        listener.warn(note)
    new, old = (
        File(overlay.text, 0o600 if overlay.holds_a_key else 0o644),
        read_file(installation.drop_in),
    )
    if old and old.text != new.text:
        return {installation.previous: old, installation.drop_in: new}
    return {installation.drop_in: new}


def record_deployment(run: StoredRun, installation: Installation, final: Final) -> None:
    service, folder = installation.service, str(installation.folder)
    record = Deployment(
        unit=service.name, user=service.user, unit_dir=folder, model=final.model, round=final.round
    )
    with acting_as(lesser_owner(run.path)):
        write_record(run.deployment, record)


def load_s(job: Job) -> float:
    """How long a server may take to answer. Without its model, it will not take long to fail."""
    try:
        return Deadlines(model_bytes=read_model(Path(job.path)).size_bytes).load_s
    except BadInput:
        return Deadlines().load_s


def _new_unit(
    run: StoredRun,
    final: Final,
    request: DeployRequest,
    installation: Installation,
    listener: Listener,
) -> str:
    if installation.unit.exists():
        raise BadInput(
            f"{installation.unit} is there, but systemd does not know it.",
            "Run systemctl daemon-reload, and check --user and --unit-dir.",
        )
    launch = served(final, run.manifest.launch, request.serving)
    if (key_file := launch.value_of("--api-key-file")) and not Path(key_file).is_file():
        raise BadInput(
            f"The key file {key_file} does not exist.", "Put one key on each line of it."
        )
    for note in exposure_notes(launch):
        listener.warn(note)
    account = account_of(request.run_as) if request.run_as else owner_of(run.path)
    return service_unit(final, launch, run_as=None if installation.service.user else account.name)


def _schedule(run: StoredRun, request: DeployRequest) -> Schedule:
    first_s = sum(trial.duration_s for trial in run.trials if trial.round == 1)
    return Schedule(request.at, request.idle_s, request.time_s or max(_LEAST_CAP_S, 2 * first_s))


def _shown(installation: Installation, files: dict[Path, File | None]) -> list[str]:
    shown = list(differences(files))
    if not installation.service.state().exists:
        return shown
    unit = installation.in_effect()
    if not installation.drop_in.exists():
        shown.insert(
            0, f"{installation.service.name} has:\nExecStart={unit.settings['ExecStart'][-1]}"
        )
    for each in (unit, installation.as_its_owner_wrote_it()):
        shown = [without_keys(text, each) for text in shown]
    return shown


def _check_free_to_change(installation: Installation) -> None:
    installation.check_writable()
    if (job := NightlyJob(installation).job).state().active == "activating":
        raise BadInput(f"{job.name} is at work on this service.", "Wait for it, or stop it.")


def _remove(installation: Installation) -> Change:
    service, nightly = installation.service, NightlyJob(installation)
    if not is_ours(installation.unit):
        raise BadInput(
            f"{service.name} is as it was before tune.", "There is nothing to roll back."
        )
    files: dict[Path, File | None] = {
        p: None for p in (installation.unit, *nightly.paths) if is_ours(p)
    }
    shown = list(differences(files))
    for unit in (nightly.timer, nightly.recovery, service):
        if installation.folder / unit.name in files:
            unit.do("disable")
            unit.do("stop")
    installation.write(files)
    return Change(
        service, shown, list(files), f"{service.name}, which tune made, is stopped and removed."
    )
