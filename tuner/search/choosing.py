"""Which configuration gets the next boot."""

from collections.abc import Iterable, Iterator, Sequence

from tuner.placement.planner import Plan
from tuner.records import Boot, Phase, Trial
from tuner.search import schedule
from tuner.search.lab import Errand, Problem
from tuner.search.labels import label_of
from tuner.search.openings import Openings
from tuner.search.screening import objection
from tuner.search.standings import Standings
from tuner.search.study import Study
from tuner.space.grid import Identity


class Chooser:
    def __init__(self, problem: Problem, study: Study) -> None:
        self._problem = problem
        self._study = study
        self._exhausted: set[tuple[int, int]] = set()
        """Leaders whose openings are spent. A shortage of memory can open some again."""
        self._likely: set[Identity] = set()

    def choose(self, standings: Standings, running: Sequence[Boot]) -> Errand | None:
        grid, trials = self._problem.grid, standings.trials
        if standings.leader and (again := standings.speeds.unlucky(standings.leader, running)):
            return Errand(again, Phase.RECHECK, again.label)
        self._problem.planner.learn(trials)
        leader, earlier = standings.leader.trial if standings.leader else None, [*trials, *running]
        plans = self._plans(standings, leader, running)
        plan = next((plan for plan in plans if not objection(plan, grid, earlier, leader)), None)
        return Errand(plan, Phase.SEARCH, label_of(plan, grid)) if plan else None

    def _plans(
        self, standings: Standings, leader: Trial | None, running: Sequence[Boot]
    ) -> Iterable[Plan]:
        problem, trials = self._problem, standings.trials
        earlier = [*trials, *running]
        exploring = not leader or schedule.may_explore(problem, earlier, leader)
        state = (leader.id if leader else 0, sum(trial.lacked_memory for trial in trials))
        if state not in self._exhausted:
            openings = Openings(problem, standings, leader, running)
            for plan in openings.likely():
                self._likely.add(problem.grid.identity(plan.params))
                yield plan
            # An opening that is running may lead to more, which have first call on the boots.
            hopeful = [b for b in running if problem.grid.identity(b.params) in self._likely]
            if hopeful and not schedule.has_boots_to_spare(problem, earlier, hopeful):
                return
            yield from openings.unlikely() if exploring else ()
            if not running:
                self._exhausted.add(state)
        if exploring:
            yield from self._sampled(earlier, leader)

    def _sampled(self, earlier: Sequence[Boot], leader: Trial | None) -> Iterator[Plan]:
        """The sampler's point, and in case that is of no use, the points around it."""
        grid, planner = self._problem.grid, self._problem.planner
        tried = {grid.identity(boot.choices) for boot in earlier}
        for choices in grid.outward_from({**grid.around(grid.stock), **self._study.suggest()}):
            if (identity := grid.identity(choices)) not in tried:
                tried.add(identity)
                # The exact estimate takes a process launch, so the rough one screens first.
                if not objection(planner.place(choices, roughly=True), grid, earlier, leader):
                    yield planner.place(choices)
