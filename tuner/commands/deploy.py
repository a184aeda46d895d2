"""tune deploy: put FINAL into a systemd service."""

from dataclasses import dataclass, field
from pathlib import Path

from tuner import system
from tuner.accounts import account_of, owner_of
from tuner.commands.retune import check_retunable
from tuner.engines import served
from tuner.errors import BadInput
from tuner.launches.served import ServedCommand, Serving
from tuner.launches.unit import service_settings
from tuner.progress import Listener
from tuner.records import Final, first_tune_s
from tuner.services.containers import check_owns_its_containers
from tuner.services.deployment import (
    Change,
    check_deployable,
    check_free_to_change,
    load_s,
    record_deployment,
    redacted_diffs,
)
from tuner.services.edit_check import keeps_its_command
from tuner.services.install import File, Files, Installation, differences
from tuner.services.privileges import (
    UnitSettings,
    check_nightly_can_run,
    give_run_to_service_user,
    warn_unless_lingering,
)
from tuner.services.systemctl import Service, find_service
from tuner.services.targets import Update, update_for
from tuner.services.timer import NightlyJob, Schedule, check_calendar
from tuner.services.units import service_unit
from tuner.store.config_run import ConfigRun, read_any_run
from tuner.store.stored import StoredRun

_MIN_RETUNE_S = 600


@dataclass(frozen=True)
class DeployRequest:
    """The options of tune deploy."""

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
class _JobUpdate:
    """What a deploy does to the nightly job."""

    files: Files
    enable: list[Service] = field(default_factory=list)
    outcome: str = ""
    """What to say afterwards, if the job takes on the run."""


def deploy(request: DeployRequest, listener: Listener) -> Change:
    run = read_any_run(request.run.absolute())
    service = find_service(request.unit, user=request.user)
    installation = Installation.of(run, service, request.unit_dir)
    if service.state().exists:
        update = update_for(
            installation, run, request.model, request.ctx, request.serving, listener
        )
        settings, enable = installation.in_effect().settings, []
        if request.run_as and [request.run_as] != settings.get("User", ["root"])[-1:]:
            raise BadInput(f"{service.name} exists, and keeps its user.", "Leave out --run-as.")
    elif isinstance(run, ConfigRun):
        raise BadInput(
            f"There is no systemd unit {service.name}.",
            f"Give --unit the service of the llama-swap or router that serves {run.manifest.path}.",
        )
    else:
        job, final = run.chosen(request.model, request.ctx)
        check_deployable(run, job, final)
        launch = served(final, run.manifest, request.serving)
        text = _new_unit(run, final, launch, request, installation, listener)
        new: dict[Path, File | None] = {installation.unit: File(text)}
        update = Update(new, redacted_diffs(installation, new), final.model, final.round, launch)
        settings, enable = service_settings(text), [service]
        check_owns_its_containers(service, settings, launch.container)
    job_update = _job_update(run, NightlyJob(installation), request, settings, listener)
    files = {**update.files, **job_update.files}
    shown, enable = [*update.diffs, *differences(job_update.files)], enable + job_update.enable
    if update.launch or job_update.files:
        installation.check_is_searched()
    if not request.dry_run:
        check_free_to_change(installation)
    if installation.drop_in in files:
        _say_what_edits_do(run, installation, listener)
    warn_unless_lingering(service, listener)
    written = [path for path, file in files.items() if file]
    if request.dry_run:
        return Change(service, shown, written, "This was a dry run: nothing has changed.")
    listener.say("\n\n".join([*shown, f"Restarting {service.name}."]))
    installation.switch(
        files, load_s(run), listener, start=True, launch=update.launch, enable=enable
    )
    record_deployment(run, installation, update.model, update.round)
    outcome = f"{service.name} runs FINAL, and has answered a request."
    if job_update.outcome:
        give_run_to_service_user(run, service, settings, listener)
        outcome += f"\n{job_update.outcome}"
    return Change(service, shown, written, outcome)


def _say_what_edits_do(
    run: StoredRun | ConfigRun, installation: Installation, listener: Listener
) -> None:
    name = installation.service.name
    if not keeps_its_command(run, installation):
        listener.warn(f"{name} has been edited since the last deploy, and FINAL overrides that.")
    listener.say(
        f"The drop-in replaces {name}'s command. If you edit that command, the drop-in steps "
        "aside at the next start, and the service runs as you wrote it until the next deploy."
    )


def _new_unit(
    run: StoredRun,
    final: Final,
    launch: ServedCommand,
    request: DeployRequest,
    installation: Installation,
    listener: Listener,
) -> str:
    """Return the text of the unit file for a service that does not exist yet."""
    if installation.unit.exists():
        raise BadInput(
            f"{installation.unit} is there, but systemd does not know it.",
            "Run systemctl daemon-reload, and check --user and --unit-dir.",
        )
    if (key_file := launch.value_of(launch.names.key_file)) and not Path(key_file).is_file():
        raise BadInput(
            f"The key file {key_file} does not exist.", "Put one key on each line of it."
        )
    for note in (*launch.withheld_notes, *launch.exposure_notes):
        listener.warn(note)
    account = account_of(request.run_as) if request.run_as else owner_of(run.path)
    return service_unit(final, launch, run_as=None if installation.service.user else account.name)


def _job_update(
    run: StoredRun | ConfigRun,
    nightly: NightlyJob,
    request: DeployRequest,
    settings: UnitSettings,
    listener: Listener,
) -> _JobUpdate:
    """Return the units that install the job if that is asked for, or else update an installed one.

    A job that retunes another run moves to this one, or it would put that run's FINAL back.
    """
    if request.nightly:
        check_calendar(request.at)
    idle_s = request.idle_s if request.nightly else nightly.idle_s_of_another_run(run.path)
    if idle_s is None:
        return _JobUpdate(nightly.updates())
    check_retunable(run.runs[0])
    check_nightly_can_run(run, nightly, settings, listener)
    default_s = max(_MIN_RETUNE_S, 2 * sum(first_tune_s(each.trials) for each in run.runs))
    schedule = Schedule(request.at, idle_s, request.time_s or default_s)
    units = nightly.files(run.path, schedule, settings, len(run.runs) * load_s(run))
    job = nightly.job
    if not request.nightly:
        own = {path: file for path, file in units.items() if path.name == job.name}
        outcome = f"{job.name} now retunes this run, on the same schedule."
        return _JobUpdate({**nightly.updates(), **own}, outcome=outcome)
    start = system.shell_line(job.argv("start", job.name))
    outcome = f"It is retuned at {request.at}. After an upgrade, do so at once with: {start}"
    return _JobUpdate(units, [nightly.recovery, nightly.timer], outcome)
