"""tune nightly: the three steps of the nightly job. Only the middle one tunes, without root."""

import contextlib
import secrets
from dataclasses import dataclass

from tuner.commands.retune import RetuneRequest, is_due, reasons_to_retune, retune
from tuner.errors import TuneError
from tuner.launches.served import Serving
from tuner.progress import Listener, Notices
from tuner.records import Deployment, NightlyResult, RetuneVerdict
from tuner.report.phrases import retune_summary
from tuner.services.deployment import load_s, record_deployment
from tuner.services.health import wait_until_idle
from tuner.services.install import File, write_file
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
    service, state = job.installation.service, job.installation.service.state()
    job.due.unlink(missing_ok=True)
    needs_repair = state.is_crashing or job.paused.exists()
    if not (needs_repair or _has_changed(run) or has_newer_final(run)):
        return f"unchanged: {service.name} is left as it is."
    command = job.installation.in_effect().command
    max_wait_s = MAX_IDLE_PERIODS * idle_s
    if not wait_until_idle(job.installation.engine, service, command, idle_s, max_wait_s):
        waited = format_duration(max_wait_s)
        return f"skipped: {service.name} was in use for {waited}. The next run tries again."
    restarts, state = state.restarts, service.state()  # Its owner may have stopped it meanwhile.
    is_crashing = state.is_crashing or state.restarts > restarts
    write_file(job.due, File(f"{secrets.token_hex(8)} {_FORCE if is_crashing else ''}"))
    if state.should_be_running:
        write_file(job.paused, File("\n".join(service.running_dependents())))
        service.do("stop")
    return None


def _has_changed(run: StoredRun | ConfigRun) -> bool:
    """Return True if a retune is due. Raise BadInput if the run's only model has gone."""
    if isinstance(run, StoredRun):
        return bool(reasons_to_retune(run))
    return any(is_due(each) for each in run.runs if each.finals())


def retune_if_due(run: StoredRun | ConfigRun, job: NightlyJob, time_s: float | None) -> None:
    """Retune if `pause` marked a retune as due, and save the outcome for `finish`."""
    if not job.due.exists():
        return
    token, _, force = job.due.read_text().partition(" ")
    notices = Notices()
    try:
        result = retune(RetuneRequest(run.path, force=force == _FORCE, time_s=time_s), notices)
        verdict, lines = result.verdict, retune_summary(result)
    except TuneError as error:
        verdict, lines = RetuneVerdict.FAILED, [f"failed: {error}"]
    summary = "\n".join([*lines, *notices.warnings])
    write_record(run.night, NightlyResult(token=token, verdict=verdict, summary=summary))


def finish(run: StoredRun | ConfigRun, job: NightlyJob) -> Summary | None:
    """Deploy FINAL, and start the service if `pause` stopped it. Return None if nothing was due."""
    if not job.due.exists():
        return None
    night = read_record(run.night, NightlyResult)
    if not night or night.token != job.due.read_text().partition(" ")[0]:
        night = NightlyResult(
            token="", verdict=RetuneVerdict.FAILED, summary="failed: tuning did not finish."
        )
    verdict, lines, was_paused = night.verdict, [night.summary], job.paused.exists()
    name, notices = job.installation.service.name, Notices()
    try:
        if deployed := verdict is not RetuneVerdict.FAILED or has_newer_final(run):
            _deploy(run, job, notices, start=was_paused)
    except (TuneError, OSError) as error:
        verdict, deployed = RetuneVerdict.FAILED, False
        lines.append(f"FINAL could not be deployed. {error}")
    if not was_paused:
        ending = f"{name} was stopped by its owner, and stays stopped."
    else:
        if deployed:
            ending = f"{name} runs FINAL, and has answered a request."
        else:
            ending = _start_earlier_command(run, job)
        with contextlib.suppress(TuneError):  # If the start failed, ExecStopPost tries again.
            if job.installation.service.state().should_be_running:
                job.installation.service.start_dependents(job.paused.read_text().split())
                job.paused.unlink()
    return Summary(verdict, "\n".join([*lines, *notices.warnings, ending]))


def _deploy(
    run: StoredRun | ConfigRun, job: NightlyJob, listener: Listener, *, start: bool
) -> None:
    record = read_record(run.deployment, Deployment)
    update = update_for(
        job.installation, run, record.model if record else None, None, Serving(), listener
    )
    job.installation.switch(update.files, load_s(run), start=start)
    record_deployment(run, job.installation, update.model, update.round)


def _start_earlier_command(run: StoredRun | ConfigRun, job: NightlyJob) -> str:
    """Start the service with its earlier command, and return a sentence on whether it answers."""
    installation, name = job.installation, job.installation.service.name
    try:
        installation.service.do("start")
        installation.require_answer(load_s(run))
    except TuneError as error:
        return f"{name} is DOWN: its earlier command does not work either. {error}"
    return f"{name} runs its earlier command, and has answered a request."
