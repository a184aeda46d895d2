"""The search proper: the baseline, the likely openings, and with a large budget, the sampler."""

from collections.abc import Sequence
from dataclasses import replace

from tuner.placement.planner import Plan
from tuner.records import Candidate, Phase, Progress, Status, Trial
from tuner.runners import Orders, Watch
from tuner.search import schedule
from tuner.search.choosing import Chooser
from tuner.search.lab import Lab, Problem
from tuner.search.labels import BASELINE, label_of
from tuner.search.openings import baseline_plan
from tuner.search.proof import check_if_lossy
from tuner.search.screening import objection
from tuner.search.speeds import Entry
from tuner.search.standings import Standings
from tuner.search.study import Study
from tuner.units import format_duration

_HOPELESS_AFTER = 4
_BASELINE_PLACEMENTS = 3


def explore(problem: Problem, lab: Lab) -> None:
    if any(trial.phase is Phase.CONFIRM for trial in lab.trials):
        return
    if not problem.past and all(trial.phase is Phase.BASELINE for trial in lab.trials):
        _measure_baseline(problem, lab)
    study = Study(problem.grid, problem.settings, lab.trials)
    chooser = Chooser(problem, study)
    while schedule.search_boots(lab.trials) < problem.settings.trials:
        standings = Standings(problem, lab.trials)
        leader = standings.leader
        reserve_s = schedule.reserve_s(problem, standings, lab.budget_s)
        if lab.seconds_left() - reserve_s < (leader.trial.duration_s if leader else 0):
            lab.listener.say("The search ends here, to keep within --time.")
            return
        if any(check_if_lossy(problem, lab, e.trial) for e in (leader, standings.baseline) if e):
            continue
        if _is_hopeless(lab.trials) or not (choice := chooser.choose(standings)):
            return
        _measure(lab, study, *choice, leader, reserve_s)


def measure_plan(problem: Problem, lab: Lab, plan: Plan) -> None:
    """One search boot of the caller's choosing."""
    study = Study(problem.grid, problem.settings, lab.trials)
    leader = Standings(problem, lab.trials).leader
    _measure(lab, study, plan, Phase.SEARCH, label_of(plan, problem.grid), leader, 0)


def _measure_baseline(problem: Problem, lab: Lab) -> None:
    """If it is the placement that fails, that is our error and not the baseline's: place again."""
    while len(lab.trials) < _BASELINE_PLACEMENTS and all(t.lacked_memory for t in lab.trials):
        problem.planner.learn(lab.trials)
        plan = baseline_plan(problem)
        fault = problem.settings.baseline_fault or "has flags that contradict each other"
        reason = objection(plan, problem.grid, lab.trials, None) if plan else fault
        if reason or not plan:
            if not lab.trials:
                lab.listener.warn(f"The baseline is not booted: it {reason}.")
            return
        if (trial := lab.run(plan, Phase.BASELINE, BASELINE, Orders())).status is Status.OK:
            _warn_of_short_time(problem, lab, trial)


def _warn_of_short_time(problem: Problem, lab: Lab, trial: Trial) -> None:
    if lab.seconds_left() < trial.duration_s:
        lab.listener.warn("--time is too short: a result needs at least one more boot.")
    if schedule.wants_fill(problem) and not schedule.can_afford_fill(problem, trial, lab.budget_s):
        lab.listener.warn(
            f"Filling the context takes about {format_duration(schedule.fill_s(problem, trial))}, "
            "which --time cannot spare. The result may not be validated at full context."
        )


def _measure(
    lab: Lab,
    study: Study,
    candidate: Candidate,
    phase: Phase,
    label: str,
    leader: Entry | None,
    reserve_s: float,
) -> None:
    # A control is never pruned: how slow it is now is the very thing that it measures.
    rival = leader.latest if leader and candidate is not leader.trial else None

    def measure(pruner: Watch) -> Trial:
        def watch(progress: Progress) -> str | None:
            return "out of time" if lab.seconds_left() < reserve_s else pruner(progress)

        orders = Orders(watch=watch)
        if rival:
            drafts = rival.samples[0].kind is not None
            orders = replace(orders, rival_tps=rival.decode_tps, rival_drafts=drafts)
        return lab.run(candidate, phase, label, orders)

    study.run(candidate.choices, rival, measure)


def _is_hopeless(trials: Sequence[Trial]) -> bool:
    """Nothing has worked, and for reasons that neither memory nor any knob explains."""
    unexplained = [t for t in trials if not (t.lacked_memory or t.refused or t.samples)]
    return len(unexplained) >= _HOPELESS_AFTER and all(t.status is not Status.OK for t in trials)
