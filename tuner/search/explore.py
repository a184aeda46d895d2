"""The search proper: the baseline, then the openings, then the sampler."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

from tuner.placement.planner import Plan
from tuner.records import Phase, Progress, Status, Trial
from tuner.runners import Watch
from tuner.search import schedule
from tuner.search.lab import Lab, Problem
from tuner.search.labels import BASELINE, label_of
from tuner.search.openings import baseline_plan, openings
from tuner.search.screening import objection
from tuner.search.standings import Standings
from tuner.search.study import Study
from tuner.units import format_duration

_HOPELESS_AFTER = 4
_BASELINE_PLACEMENTS = 3


def explore(problem: Problem, lab: Lab) -> None:
    if any(trial.phase in (Phase.VALIDATE, Phase.CONFIRM) for trial in lab.trials):
        return
    if all(trial.phase is Phase.BASELINE for trial in lab.trials):
        _measure_baseline(problem, lab)
    study = Study(problem.grid, problem.settings, lab.trials)
    while sum(trial.phase is Phase.SEARCH for trial in lab.trials) < problem.settings.trials:
        standings = Standings(problem, lab.trials)
        leader = standings.leader
        reserve_s = (
            schedule.reserve_s(problem, leader, standings.baseline, lab.budget_s) if leader else 0
        )
        if lab.seconds_left() - reserve_s < (leader.duration_s if leader else 0):
            lab.listener.say("The search ends here, to keep within --time.")
            return
        if _is_hopeless(lab.trials) or not (plan := _next_plan(problem, study, standings)):
            return
        study.run(plan.choices, leader, partial(_measure, problem, lab, plan, reserve_s))


def _measure_baseline(problem: Problem, lab: Lab) -> None:
    """If it is the placement that fails, that is our error and not the baseline's: place again."""
    while len(lab.trials) < _BASELINE_PLACEMENTS and all(
        t.status.lacked_memory for t in lab.trials
    ):
        problem.planner.learn(lab.trials)
        plan = baseline_plan(problem)
        if reason := objection(plan, problem.grid, lab.trials, None):
            if not lab.trials:
                lab.listener.warn(f"The baseline is not booted: it {reason}.")
            return
        if (trial := lab.run(plan, Phase.BASELINE, BASELINE)).status is Status.OK:
            _warn_of_short_time(problem, lab, trial)


def _warn_of_short_time(problem: Problem, lab: Lab, trial: Trial) -> None:
    if lab.seconds_left() < trial.duration_s:
        lab.listener.warn("--time is too short: a result needs at least one more boot.")
    if schedule.wants_proof(problem) and not schedule.can_afford_proofs(
        problem, trial, lab.budget_s
    ):
        lab.listener.warn(
            f"Filling the context takes about {format_duration(schedule.proof_s(problem, trial))}, "
            "which --time cannot spare. The result may not be validated at full context."
        )


def _measure(problem: Problem, lab: Lab, plan: Plan, reserve_s: float, pruner: Watch) -> Trial:
    def watch(progress: Progress) -> str | None:
        return "out of time" if lab.seconds_left() < reserve_s else pruner(progress)

    return lab.run(plan, Phase.SEARCH, label_of(plan, problem.grid), watch)


def _next_plan(problem: Problem, study: Study, standings: Standings) -> Plan | None:
    trials, leader = standings.trials, standings.leader
    problem.planner.learn(trials)
    plans = chain(openings(problem, trials, leader), _sampled(problem, study, standings))
    return next((plan for plan in plans if not objection(plan, problem.grid, trials, leader)), None)


def _sampled(problem: Problem, study: Study, standings: Standings) -> Iterator[Plan]:
    """The sampler's point, and in case that is of no use, the points around it."""
    grid, planner = problem.grid, problem.planner
    tried = {grid.identity(trial.choices) for trial in standings.trials}
    for choices in grid.outward_from({**grid.around(grid.stock), **study.suggest()}):
        if (identity := grid.identity(choices)) not in tried:
            tried.add(identity)
            # The exact estimate takes a process launch, so the rough one screens first.
            rough = planner.place(choices, roughly=True)
            if not objection(rough, grid, standings.trials, standings.leader):
                yield planner.place(choices)


def _is_hopeless(trials: Sequence[Trial]) -> bool:
    """Nothing has worked, and for reasons that neither memory nor any knob explains."""
    unexplained = [t for t in trials if not (t.status.lacked_memory or t.refused)]
    return len(unexplained) >= _HOPELESS_AFTER and all(t.status is not Status.OK for t in trials)
