"""Which configuration gets the next boot."""

from collections.abc import Iterable, Iterator, Sequence

from tuner.placement.planner import Plan
from tuner.records import Candidate, Phase, Trial
from tuner.search import schedule
from tuner.search.lab import Problem
from tuner.search.labels import label_of
from tuner.search.openings import Openings
from tuner.search.screening import objection
from tuner.search.standings import Standings
from tuner.search.study import Study


class Chooser:
    def __init__(self, problem: Problem, study: Study) -> None:
        self._problem = problem
        self._study = study
        self._exhausted: set[tuple[int, int]] = set()
        """Leaders whose openings are spent. A shortage of memory can open some again."""

    def choose(self, standings: Standings) -> tuple[Candidate, Phase, str] | None:
        grid, trials = self._problem.grid, standings.trials
        if standings.leader and (again := standings.speeds.to_recheck(standings.leader)):
            return again, Phase.RECHECK, again.label
        self._problem.planner.learn(trials)
        leader = standings.leader.trial if standings.leader else None
        plans = self._plans(standings, leader)
        plan = next((plan for plan in plans if not objection(plan, grid, trials, leader)), None)
        return (plan, Phase.SEARCH, label_of(plan, grid)) if plan else None

    def _plans(self, standings: Standings, leader: Trial | None) -> Iterable[Plan]:
        trials = standings.trials
        exploring = not leader or schedule.may_explore(self._problem, trials, leader)
        state = (leader.id if leader else 0, sum(trial.lacked_memory for trial in trials))
        if state not in self._exhausted:
            openings = Openings(self._problem, standings, leader)
            yield from openings.likely()
            yield from openings.unlikely() if exploring else ()
            self._exhausted.add(state)
        if exploring:
            yield from self._sampled(trials, leader)

    def _sampled(self, trials: Sequence[Trial], leader: Trial | None) -> Iterator[Plan]:
        """The sampler's point, and in case that is of no use, the points around it."""
        grid, planner = self._problem.grid, self._problem.planner
        tried = {grid.identity(trial.choices) for trial in trials}
        for choices in grid.outward_from({**grid.around(grid.stock), **self._study.suggest()}):
            if (identity := grid.identity(choices)) not in tried:
                tried.add(identity)
                # The exact estimate takes a process launch, so the rough one screens first.
                if not objection(planner.place(choices, roughly=True), grid, trials, leader):
                    yield planner.place(choices)
