"""The search of a retune: short while the current settings hold, and whole once they do not."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tuner.placement.planner import Plan
from tuner.records import Phase, Status, Trial, first_tune_s
from tuner.search import USUAL_TRIALS, schedule
from tuner.search.explore import explore, measure_plan
from tuner.search.lab import Errand, Lab, Past, Problem
from tuner.search.labels import CURRENT
from tuner.search.moves import likely_lines
from tuner.search.openings import Openings, has_move
from tuner.search.proof import prove
from tuner.search.screening import objection
from tuner.search.standings import Standings
from tuner.space.grid import Point
from tuner.stats import is_clearly_slower

_MOST_PROBES = 3
_SHARE_OF_THE_FIRST_TUNE = 0.45
"""Less than half, since a run also spends time between its boots."""


def search_again(problem: Problem, lab: Lab) -> None:
    past = problem.past
    assert past
    if _still_holds(problem, lab, past):
        _probe(problem, lab, past)
        standings = Standings(problem, lab.trials)
        if standings.finalist is standings.baseline:
            return
    else:
        # However few boots the run allowed itself, a service is waiting for something that works.
        problem = problem.with_trials(max(problem.settings.trials, USUAL_TRIALS))
        for choices in (past.choices, problem.grid.stock):
            problem.planner.learn(lab.trials)
            _try(problem, lab, problem.planner.place(choices))
    explore(problem, lab)


def _still_holds(problem: Problem, lab: Lab, past: Past) -> bool:
    plan = problem.planner.assess(past.params, past.choices)
    trial = lab.run(Errand(plan, Phase.BASELINE, CURRENT))
    if trial.status is not Status.OK or not prove(problem, lab, trial):
        return False
    return not is_clearly_slower([trial.score(problem.settings.objective)], past.scores)


def _probe(problem: Problem, lab: Lab, past: Past) -> None:
    """Whatever is new gets a boot. Old rivals take turns over the nights, as time allows."""
    current = lab.trials[0]
    first_s = first_tune_s(past.trials)
    most = min(_MOST_PROBES, problem.settings.trials)
    for plan, is_new in _challengers(problem, lab, past, current):
        boots = schedule.search_boots(lab.trials)
        needed_s = sum(trial.duration_s for trial in lab.trials) + 2 * current.duration_s
        too_long = needed_s > _SHARE_OF_THE_FIRST_TUNE * first_s and boots and not is_new
        if boots >= most or too_long or lab.seconds_left() < 2 * current.duration_s:
            return
        _try(problem, lab, plan)


def _challengers(
    problem: Problem, lab: Lab, past: Past, current: Trial
) -> Iterator[tuple[Plan, bool]]:
    grid, objective = problem.grid, problem.settings.objective
    problem.planner.learn(lab.trials)
    placed_anew = problem.planner.place(past.choices)
    if placed_anew.estimate.offloaded < current.estimate.offloaded:
        yield placed_anew, True
    openings = Openings(problem, Standings(problem, lab.trials), current)
    lines = likely_lines(grid, openings.here, objective, on_cpu=bool(current.estimate.offloaded))
    shares = _shares_of_the_best(problem, past.trials)

    def record(move: Point) -> tuple[int, float]:
        """The round in which it was last tried, and how far behind it was then."""
        tried = (t for t in reversed(past.trials) if t.id in shares and has_move(grid, t, move))
        last = next(tried, None)
        return (last.round, -shares[last.id]) if last else (0, 0)

    records = [(record(line[0]), line[0]) for line in lines if line]
    for (last_round, _), move in sorted(records, key=lambda entry: entry[0]):
        for plan in openings.plans([move]):
            yield plan, not last_round


def _shares_of_the_best(problem: Problem, trials: Sequence[Trial]) -> dict[int, float]:
    """By trial. Each is compared within its round, since builds differ."""
    objective, by_round = problem.settings.objective, defaultdict(list)
    scores = {t.id: t.score(objective) for t in trials if t.status is Status.OK and t.samples}
    for trial in trials:
        if trial.id in scores:
            by_round[trial.round].append(scores[trial.id])
    return {
        trial.id: scores.get(trial.id, 0) / max(by_round[trial.round], default=1)
        for trial in trials
        if trial.phase in (Phase.BASELINE, Phase.SEARCH)
    }


def _try(problem: Problem, lab: Lab, plan: Plan) -> None:
    leader = Standings(problem, lab.trials).leader
    if not objection(plan, problem.grid, lab.trials, leader.trial if leader else None):
        measure_plan(problem, lab, plan)
