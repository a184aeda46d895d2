"""Attempting a trial again when its failure may have been bad luck."""

from collections.abc import Callable, Collection
from pathlib import Path

from tuner import system
from tuner.errors import Halted
from tuner.execution.trial import TrialRunner
from tuner.preparation.changes import require_unchanged
from tuner.progress import Listener
from tuner.records import Blame, Phase, Status, Trial, TrialSpec
from tuner.report.phrases import in_flags
from tuner.store.files import append_to_log, log_heading, read_trial_log, trial_log_path
from tuner.store.folder import RunFolder

_MOST_ATTEMPTS = 5
_DROPOUT_MARK = "tune: an RPC server dropped out during this trial"


def until_conclusive(
    attempt: Callable[[], Trial], forgiven: Collection[Blame], on_void: Callable[[Trial], None]
) -> Trial:
    """Return the first attempt that counts. The search never sees the others.

    An attempt that was spoilt from outside never counts. Nor does the first `forgiven` failure.
    """
    voided: list[str] = []
    had_second_chance = False
    while len(voided) < _MOST_ATTEMPTS:
        trial = attempt()
        if trial.fault in forgiven and not had_second_chance:
            had_second_chance = True
        elif trial.fault is not Blame.OUTSIDE:
            return trial.model_copy(
                update={"voided": voided, "had_second_chance": had_second_chance}
            )
        voided.append(f"{trial.status}, {trial.cause}")
        on_void(trial)
    raise Halted(
        f"Trial {trial.id} was spoilt {_MOST_ATTEMPTS} times in a row: {trial.cause}.",
        "Wait until the machine is left alone.",
    )


def run_with_retries(
    runner: TrialRunner, spec: TrialSpec, forgiven: Collection[Blame], attempt: Callable[[], Trial]
) -> Trial:
    """Attempt a trial until it is conclusive, under one id and with every attempt in its log.

    If the server or what it loads changes meanwhile, this raises, so that nothing is recorded.
    """
    engine, log_path, earlier_logs = runner.engine, trial_log_path(runner.logs_folder, spec.id), []

    def checked_attempt() -> Trial:
        require_unchanged(engine.manifest, engine.spec)
        trial = (
            _retry_after_dropout(runner, spec, attempt) if engine.manifest.launch.rpc else attempt()
        )
        require_unchanged(engine.manifest, engine.spec)
        return trial

    def on_void(trial: Trial) -> None:
        earlier_logs.append(read_trial_log(log_path))
        cause = str(trial.cause).rstrip(".")
        runner.listener.warn(f"Trial {spec.id} runs again, since this may be bad luck: {cause}.")

    trial = until_conclusive(checked_attempt, forgiven, on_void)
    for log in earlier_logs:
        _append_earlier_attempt(log_path, log)
    return trial


def _retry_after_dropout(
    runner: TrialRunner, spec: TrialSpec, attempt: Callable[[], Trial]
) -> Trial:
    """Attempt a trial again if an RPC server drops out. A second dropout fails the trial."""
    log_path = trial_log_path(runner.logs_folder, spec.id)
    while True:
        runner.engine.wait_for_remotes()
        first_log = _log_of_dropout(spec, log_path)
        trial = attempt()
        # A buffer that a dead server cannot allocate is logged as one that did not fit.
        lost = runner.engine.lost_remotes(read_trial_log(log_path)) if trial.status.failed else []
        if first_log:
            _append_earlier_attempt(log_path, first_log)
        if not lost:
            return trial
        stage = f" during {trial.stopped_at.stage}" if trial.stopped_at else ""
        cause = f"the RPC server {' or '.join(lost)} dropped out{stage}"
        if first_log:
            verdict = {"status": Status.CRASHED, "cause": f"{cause}, for the second time"}
            verdict["blame"] = Blame.CONFIGURATION
            return trial.model_copy(update={**verdict, "shortage": None, "refused": {}})
        append_to_log(log_path, _DROPOUT_MARK)  # So that a resumed run knows of it too.
        runner.listener.warn(f"In trial {spec.id}, {cause}. The trial will run again.")


def _log_of_dropout(spec: TrialSpec, log_path: Path) -> str | None:
    """Return the log of an earlier attempt at this trial, if that ended in a dropout."""
    log = read_trial_log(log_path) if log_path.exists() else ""
    is_same_launch = log.startswith(log_heading(spec.command, spec.env))
    return log if is_same_launch and _DROPOUT_MARK in log else None


def _append_earlier_attempt(log_path: Path, log: str) -> None:
    append_to_log(log_path, f"tune: the log of an earlier try follows\n{log}")


def recover_lost_trial(folder: RunFolder, listener: Listener) -> None:
    """Deal with the trial that tune or its host died in: it runs again once, and then fails."""
    if not (lost := folder.left_in_flight()):
        return
    spec, host_died = lost.boot, lost.host_boot_id != system.boot_id()
    event = "the host went down" if host_died else "tune was killed"
    label = in_flags(spec.label, folder.manifest.server.engine)
    described = f"Trial {spec.id} ({label}) was running when {event}"
    # A killed tune may be the user's doing, so it never fails a trial that the result needs.
    is_suspect = host_died or spec.phase in (Phase.SEARCH, Phase.RECHECK)
    if is_suspect and lost.was_lost_before:
        listener.warn(f"{described}, for the second time. It counts as crashed.")
        cause = f"{event} while it ran, for the second time"
        folder.add(Trial(**dict(spec), status=Status.CRASHED, cause=cause))
    else:
        listener.warn(f"{described}. It runs again.")
        folder.lost_once = spec if is_suspect else None
    folder.clear_in_flight()
