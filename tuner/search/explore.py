"""The search proper: the baseline, the likely openings, and with a large budget, the sampler."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from tuner.placement.planner import Plan
from tuner.records import Candidate, Phase, Progress, Status, Trial
from tuner.runners import Orders, Watch
from tuner.search import schedule
from tuner.search.lab import Lab, Problem
from tuner.search.labels import BASELINE, label_of
from tuner.search.openings import Openings, baseline_plan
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
    if all(trial.phase is Phase.BASELINE for trial in lab.trials):
        _measure_baseline(problem, lab)
    study = Study(problem.grid, problem.settings, lab.trials)
    while schedule.search_boots(lab.trials) < problem.settings.trials:
        standings = Standings(problem, lab.trials)
        leader = standings.leader
        reserve_s = schedule.reserve_s(problem, standings, lab.budget_s)
        if lab.seconds_left() - reserve_s < (leader.trial.duration_s if leader else 0):
            lab.listener.say("The search ends here, to keep within --time.")
            return
        if any(check_if_lossy(problem, lab, e.trial) for e in (leader, standings.baseline) if e):
            continue
        if _is_hopeless(lab.trials) or not (choice := _choose(problem, study, standings)):
            return
        # A control is never pruned: how slow it is now is the very thing that it measures.
        rival = leader if leader and choice[0] is not leader.trial else None
        measure = partial(_measure, lab, *choice, rival, reserve_s)
        study.run(choice[0].choices, rival.latest if rival else None, measure)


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
    candidate: Candidate,
    phase: Phase,
    label: str,
    rival: Entry | None,
    reserve_s: float,
    pruner: Watch,
) -> Trial:
    def watch(progress: Progress) -> str | None:
        return "out of time" if lab.seconds_left() < reserve_s else pruner(progress)

    orders = Orders(watch=watch)
    if rival:
        drafts = rival.latest.samples[0].kind is not None
        orders = replace(orders, rival_tps=rival.latest.decode_tps, rival_drafts=drafts)
    return lab.run(candidate, phase, label, orders)


def _choose(
    problem: Problem, study: Study, standings: Standings
) -> tuple[Candidate, Phase, str] | None:
    trials, leader = standings.trials, standings.leader.trial if standings.leader else None
    if standings.leader and (again := standings.speeds.to_recheck(standings.leader)):
        return again, Phase.RECHECK, again.label
    problem.planner.learn(trials)
    openings = Openings(problem, standings, leader)
    plans = openings.likely()
    if not leader or schedule.may_explore(problem, trials, leader):
        plans = chain(plans, openings.unlikely(), _sampled(problem, study, trials, leader))
    plan = next((plan for plan in plans if not objection(plan, problem.grid, trials, leader)), None)
    return (plan, Phase.SEARCH, label_of(plan, problem.grid)) if plan else None


def _sampled(
    problem: Problem, study: Study, trials: Sequence[Trial], leader: Trial | None
) -> Iterator[Plan]:
    """The sampler's point, and in case that is of no use, the points around it."""
    grid, planner = problem.grid, problem.planner
    tried = {grid.identity(trial.choices) for trial in trials}
    for choices in grid.outward_from({**grid.around(grid.stock), **study.suggest()}):
        if (identity := grid.identity(choices)) not in tried:
            tried.add(identity)
            # The exact estimate takes a process launch, so the rough one screens first.
            if not objection(planner.place(choices, roughly=True), grid, trials, leader):
                yield planner.place(choices)


def _is_hopeless(trials: Sequence[Trial]) -> bool:
    """Nothing has worked, and for reasons that neither memory nor any knob explains."""
    unexplained = [t for t in trials if not (t.lacked_memory or t.refused or t.samples)]
    return len(unexplained) >= _HOPELESS_AFTER and all(t.status is not Status.OK for t in trials)
