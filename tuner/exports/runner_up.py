"""A trial's configuration, made to stand in FINAL's place in an export."""

from tuner.errors import BadInput
from tuner.records import Final, JobSpec, Phase, Status, Trial, Verdict
from tuner.store.results import summarise
from tuner.store.stored import StoredRun


def runner_up(run: StoredRun, number: int) -> tuple[JobSpec, Final, str]:
    """Return a trial's job, the trial as a FINAL, and a sentence on what is proved of it."""
    trial = _exportable(run, number)
    job = run.job_named(trial.job)
    alike = [each for each in run.trials_of(job) if each.params == trial.params]
    if failure := next((each for each in alike if each.status.failed), None):
        raise BadInput(
            f"Trial {number} is not exported: its flags failed in trial {failure.id} "
            f"({failure.status}: {failure.cause}).",
            "Choose another from tune show.",
        )
    passed = (t for t in reversed(alike) if t.phase is Phase.VALIDATE and t.status is Status.OK)
    validation = next(passed, None)
    at_depth = validation.full_context if validation else None
    final = Final(
        **dict(summarise([trial], trial.label)),
        command=trial.command,
        env=trial.env,
        verdict=Verdict.PLACED,
        baseline=None,
        gain=None,
        decode_gain=None,
        prefill_gain=None,
        could_have_missed=None,
        held_back=None,
        objective=run.manifest.request.objective,
        serves=run.manifest.request.serves,
        round=trial.round,
        validated_ctx=job.ctx if at_depth else None,
        full_context_tps=round(at_depth.decode_tps, 2) if at_depth else None,
        kl=validation.kl if validation else None,
    )
    if validation:
        return job, final, f"This is trial {number}. It was validated in trial {validation.id}."
    unproved = "it was not validated, and its speed is that of one trial"
    return job, final, f"This is trial {number}, which is UNPROVED: {unproved}."


def _exportable(run: StoredRun, number: int) -> Trial:
    trial = next((trial for trial in run.trials if trial.id == number), None)
    if not trial:
        fault = f"{run.path} has no trial {number}."
    elif trial.status is not Status.OK:
        fault = f"Trial {number} is not exported: it ended as {trial.status} ({trial.cause})."
    elif not trial.samples:
        fault = f"Trial {number} was not timed: it served only to check other trials' output."
    elif trial not in run.current_trials():
        fault = f"Trial {number} is not of the run's current round, and so may be of another build."
    else:
        return trial
    raise BadInput(fault, "Choose another from tune show.")
