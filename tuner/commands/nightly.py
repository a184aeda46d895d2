"""tune nightly: the three steps of the nightly job. Only the middle one tunes, without root."""

import secrets
from dataclasses import dataclass

from tuner import system
from tuner.commands.retune import RetuneRequest, is_due, reasons_to_retune, retune
from tuner.errors import TuneError
from tuner.launchers.container import remove_orphans
from tuner.launches.served import Serving
from tuner.progress import Listener, Notices
from tuner.records import Deployment, NightlyResult, RetuneVerdict
from tuner.report.phrases import retune_summary
from tuner.services.deployment import load_s, record_deployment
from tuner.services.edit_check import check_owner_kept_the_command, is_outdated
from tuner.services.health import wait_until_idle
from tuner.services.install import File, write_file
from tuner.services.pause import GAVE_WAY, check_can_pause
from tuner.services.privileges import check_gives_no_rights
from tuner.services.state import Condition, State
from tuner.services.systemctl import Service
from tuner.services.targets import has_newer_final, update_for
from tuner.services.timer import MAX_IDLE_PERIODS, NightlyJob
from tuner.store.config_run import ConfigRun
from tuner.store.files import read_record, write_record
from tuner.store.stored import StoredRun
from tuner.units import format_duration

_FORCE = "force"


@dataclass(frozen=True)
class Summary:
    """The verdict of one night's job, and the text to print for it."""

    verdict: RetuneVerdict
    text: str


def pause(run: StoredRun | ConfigRun, job: NightlyJob, idle_s: float) -> str | None:
    """Mark a retune as due and stop the service, or else return the reason to skip tonight."""
    installation, service = job.installation, job.installation.service
    job.due.unlink(missing_ok=True)
    check_owner_kept_the_command(run, installation)
    state = service.settled_state()
    needs_repair = state.is_crashing or job.paused.exists()
    if not (needs_repair or _has_changed(run) or has_newer_final(run) or is_outdated(installation)):
        down = [] if state.should_be_running else [_why_it_stays_down(service, state)]
        return "\n".join([f"unchanged: {service.name} is left as it is.", *down])
    check_can_pause(service)
    command, max_wait_s = installation.in_effect().command, MAX_IDLE_PERIODS * idle_s
    if not wait_until_idle(installation.engine, service, command, idle_s, max_wait_s):
        waited = format_duration(max_wait_s)
        return f"skipped: {service.name} was in use for {waited}. The next run tries again."
    restarts, state = state.restarts, service.settled_state()  # It may have been stopped meanwhile.
    is_crashing = state.is_crashing or state.restarts > restarts
    if state.should_be_running:
        dependents = [*_dependents(job), *service.running_dependents()]
        write_file(job.paused, File("\n".join(dict.fromkeys(dependents))))
    write_file(job.due, File(f"{secrets.token_hex(8)} {_FORCE if is_crashing else ''}"))
    job.pause.begin_for_job(job.job, job.due)
    return None


def interrupted(job: NightlyJob, step: str) -> str:
    """Return what to say of a step that a signal ended, and keep a retune from following it."""
    if step == "pause":
        job.due.unlink(missing_ok=True)
    return f"The job's {step} step was stopped."


def _token(job: NightlyJob) -> tuple[str, str]:
    """Return tonight's token, which is empty if nothing is due, and whether to force a retune."""
    token, _, force = system.read_or_empty(job.due).strip().partition(" ")
    return token, force


def _dependents(job: NightlyJob) -> list[str]:
    return system.read_or_empty(job.paused).split()


def _why_it_stays_down(service: Service, state: State) -> str:
    start = system.shell_line(service.argv("start", service.name))
    if state.condition is Condition.KILLED:
        return (
            f"{service.name} was ended by a signal, which may have been a crash or its owner's "
            f"doing. To be safe, it stays stopped. Start it with: {start}"
        )
    if service.is_on_demand():
        return f"{service.name} is stopped until it is next needed."
    return f"{service.name} was stopped by its owner, and stays stopped. Start it with: {start}"


def _has_changed(run: StoredRun | ConfigRun) -> bool:
    """Return True if a retune is due. Raise BadInput if the run's only model has gone."""
    if isinstance(run, StoredRun):
        return bool(reasons_to_retune(run))
    return any(is_due(each) for each in run.runs if each.finals())


def retune_if_due(run: StoredRun | ConfigRun, job: NightlyJob, time_s: float | None) -> None:
    """Retune if `pause` marked a retune as due, and save the outcome for `finish`."""
    token, force = _token(job)
    if token in ("", GAVE_WAY):
        return
    notices = Notices()
    try:
        result = retune(RetuneRequest(run.path, force=force == _FORCE, time_s=time_s), notices)
        verdict, lines = result.verdict, retune_summary(result)
    except TuneError as error:
        verdict, lines = RetuneVerdict.FAILED, [f"failed: {error}"]
    summary = "\n".join([*lines, *notices.warnings])
    write_record(run.night, NightlyResult(token=token, verdict=verdict, summary=summary))


def finish(run: StoredRun | ConfigRun, job: NightlyJob) -> Summary | None:
    """Deploy FINAL, and start what `pause` stopped. Return None if there is nothing to finish.

    If the job is ending, its ExecStopPost starts the service, or leaves that to the next boot.
    """
    if not job.due.exists() or job.is_ending():
        return None
    for container in filter(None, (each.manifest.server.container for each in run.runs)):
        remove_orphans(container.runtime)  # A trial's would hold the memory that the service needs.
    job.pause.release()
    service, notices, (token, _) = job.installation.service, Notices(), _token(job)
    if token == GAVE_WAY:
        text = f"skipped: something started {service.name}, so the retune gave way to it."
        return Summary(RetuneVerdict.UNCHANGED, f"{text} The next run tries again.")
    night = read_record(run.night, NightlyResult)
    if not night or night.token != token:
        night = NightlyResult(
            token="", verdict=RetuneVerdict.FAILED, summary="failed: tuning did not finish."
        )
    verdict, lines, state = night.verdict, [night.summary], service.settled_state()
    was_paused = job.paused.exists()
    try:
        if deployed := verdict is not RetuneVerdict.FAILED or has_newer_final(run):
            start = was_paused or state.should_be_running or service.is_on_demand()
            _deploy(run, job, notices, start=start)
    except (TuneError, OSError) as error:
        verdict, deployed = RetuneVerdict.FAILED, False
        lines.append(f"FINAL could not be deployed. {error}")
    if job.is_ending():
        return None
    if not (was_paused or state.should_be_running):
        ending = _why_it_stays_down(service, state)
    elif deployed:
        ending = f"{service.name} runs FINAL, and has answered a request."
        job.paused.unlink(missing_ok=True)
    else:
        ending = _start_earlier_command(run, job, notices)
    return Summary(verdict, "\n".join([*lines, *notices.warnings, ending]))


def _deploy(
    run: StoredRun | ConfigRun, job: NightlyJob, listener: Listener, *, start: bool
) -> None:
    installation, record = job.installation, read_record(run.deployment, Deployment)
    check_owner_kept_the_command(run, installation)
    if not installation.service.user:
        settings = installation.without_our_drop_in().settings
        check_gives_no_rights(run, installation.service, settings)
    if is_outdated(installation):
        listener.warn(f"The drop-in is renewed from {installation.service.name} as it is now.")
    update = update_for(
        installation, run, record.model if record else None, None, Serving(), listener
    )
    installation.switch(
        update.files | job.updates(),
        load_s(run),
        listener,
        start=start,
        launch=update.launch,
        dependents=_dependents(job),
    )
    record_deployment(run, installation, update.model, update.round)


def _start_earlier_command(run: StoredRun | ConfigRun, job: NightlyJob, listener: Listener) -> str:
    """Start the service with its earlier command, and return a sentence on whether it answers."""
    name = job.installation.service.name
    try:
        job.installation.restart(load_s(run), _dependents(job), listener)
    except TuneError as error:  # The marker stays, so that ExecStopPost tries once more.
        return f"{name} is DOWN: its earlier command does not work either. {error}"
    job.paused.unlink(missing_ok=True)
    return f"{name} runs its earlier command, and has answered a request."
