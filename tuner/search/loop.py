"""The search: measure the baseline, then keep every worker busy with the sampler's choices."""

from collections.abc import Sequence
from dataclasses import replace

from tuner.engines.base import Plan
from tuner.records import Label, Phase, Status, Trial, Worker
from tuner.search import DEFAULT_TRIALS, budget
from tuner.search.candidates import Candidates, baseline_plan, skip_reason
from tuner.search.executor import Executor, TrialRequest
from tuner.search.job import TuningJob
from tuner.search.ranking import Ranking
from tuner.search.sampler import Chooser
from tuner.search.study import Study
from tuner.search.validate import validation_task
from tuner.units import format_duration

_MOST_UNEXPLAINED_FAILURES = 4
_BASELINE_PLACEMENTS = 3


def search(job: TuningJob, executor: Executor) -> None:
    """Measure the baseline and search, unless a resumed run had already gone on to confirm."""
    if all(trial.phase is Phase.BASELINE for trial in executor.trials):
        _measure_baseline(job, executor)
    since = max((trial.id for trial in executor.trials if trial.status.failed), default=0)
    is_confirming = any(t.phase is Phase.CONFIRM and t.id > since for t in executor.trials)
    if job.search_until or not is_confirming:
        search_further(job, executor)


def search_further(job: TuningJob, executor: Executor) -> bool:
    """Run trials until the budget is spent or another is not worth its time. True if any ran."""
    before = len(executor.trials)
    study = Study(job, job.settings.seed + before)
    while _has_trials_left(job, executor, ranking := Ranking(job, executor.trials)):
        reserve_s = budget.reserve_s(ranking, executor.budget_s)
        if executor.seconds_left() - reserve_s < budget.trial_s(ranking.leader):
            executor.listener.say("The search ends here, to keep within --time.")
            break
        study.learn(ranking.trials)
        if check := executor.due_check():
            executor.start(*check)
        elif step := _next_trial(executor, study, ranking):
            request, worker = step
            study.start(executor, request, worker, ranking, reserve_s)
        elif executor.running():
            executor.wait()
        else:
            break
        while executor.running() and not executor.idle():
            executor.wait()
    executor.drain()
    return len(executor.trials) > before


def _has_trials_left(job: TuningJob, executor: Executor, ranking: Ranking) -> bool:
    """Return True unless --trials is spent. The sampler may repeat as many trials again."""
    most, begun = job.search_until or job.settings.trials, [*executor.trials, *executor.running()]
    if job.warm_start and not ranking.holds_up:  # A service is waiting for something that works.
        most = max(most, DEFAULT_TRIALS)
    repeats = sum(trial.phase is Phase.RECHECK for trial in begun)
    has_room = budget.search_trials(begun) < most and repeats < max(most, job.settings.trials)
    return has_room and not _is_hopeless(executor.trials)


def _next_trial(
    executor: Executor, study: Study, ranking: Ranking
) -> tuple[TrialRequest, Worker] | None:
    """Return the sampler's choice and a worker for it, or None until a running trial has ended."""
    job, running = ranking.job, executor.running()
    # Until something works, trials run one at a time: each failure corrects the next.
    if not executor.idle() or (running and not ranking.leader):
        return None
    candidates = Candidates(ranking, study.fitted)
    chooser = Chooser(ranking, candidates, running, executor.idle()[0].name)
    # A retune always tries something, since an upgrade can bring a gain that nothing foretells.
    is_first = job.warm_start and not budget.search_trials([*ranking.trials, *running])
    is_asked_for = job.search_until or job.settings.trials > DEFAULT_TRIALS
    must_try = bool(is_first or is_asked_for) or not ranking.leader
    if not (candidate := study.suggest(chooser, must_try=must_try)):
        return None
    phase = Phase.SEARCH if isinstance(candidate, Plan) else Phase.RECHECK
    request = TrialRequest(candidate, phase, job.label(candidate))
    is_checked = job.engine.CHECKS_EVERY_TRIAL and phase is Phase.SEARCH
    if is_checked or candidates.needs_check(candidate):  # Before anything is built on it.
        request = replace(request, task=validation_task(job, executor, candidate, fill=False))
    free = executor.free_for(candidate)
    return (request, free[0]) if free else None


def _measure_baseline(job: TuningJob, executor: Executor) -> None:
    """Time the baseline on every worker. If tune's placement of it does not fit, place it again."""
    while all(trial.lacked_memory for trial in executor.trials):
        trials = executor.trials
        if len({job.space.identity(trial.params) for trial in trials}) >= _BASELINE_PLACEMENTS:
            return
        plan = baseline_plan(job, job.engine.planner(trials))
        reason = skip_reason(job, plan, trials) if plan else job.space.baseline_fault
        if reason or not plan:
            if not trials:
                executor.listener.warn(f"The baseline is not tried: it {reason}.")
            return
        label, most = (
            Label.CURRENT if job.warm_start else Label.BASELINE,
            max(1, job.settings.trials),
        )
        ended = executor.run_together(TrialRequest(plan, Phase.BASELINE, label), most)
        if worked := [trial for trial in ended if trial.status is Status.OK and not job.warm_start]:
            _warn_of_short_time(job, executor, worked[0])


def _warn_of_short_time(job: TuningJob, executor: Executor, trial: Trial) -> None:
    if executor.seconds_left() < trial.duration_s:
        executor.listener.warn("--time is too short: a result needs at least one more trial.")
    if budget.wants_fill(job) and not budget.can_afford_fill(job, trial, executor.budget_s):
        executor.listener.warn(
            f"Filling the context takes about {format_duration(budget.fill_s(job, trial))}, "
            "which --time cannot spare. The result may not be validated at full context."
        )


def _is_hopeless(trials: Sequence[Trial]) -> bool:
    """Return True if nothing has worked, for reasons that neither memory nor a knob explains."""
    if any(trial.status is Status.OK for trial in trials):
        return False
    if any(trial.remedy for trial in trials):
        return True
    unexplained = (t for t in trials if not (t.lacked_memory or t.refused or t.samples))
    return len({repr(trial.params) for trial in unexplained}) >= _MOST_UNEXPLAINED_FAILURES
