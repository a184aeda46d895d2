"""One rung of a ladder: placed by the memory plan, and placed again if that proves too much."""

from collections.abc import Iterator

from tuner.placement.planner import Plan
from tuner.records import Candidate, Phase, Trial
from tuner.runners import Orders
from tuner.search.lab import Errand, Lab, Problem
from tuner.search.labels import label_of
from tuner.search.openings import Openings, trades
from tuner.search.screening import objection
from tuner.search.standings import Standings
from tuner.space.knobs import is_lossy

_MOST_BOOTS = 5
_ORDERS = Orders(timed=False, converse=True)


def climb(problem: Problem, lab: Lab) -> Trial | None:
    """The last boot, which is the one that counts. None if nothing was worth one."""
    while len(lab.trials) < _MOST_BOOTS and all(t.lacked_memory or t.refused for t in lab.trials):
        problem.planner.learn(lab.trials)
        plans = (
            p for p in _plans(problem, lab) if not objection(p, problem.grid, lab.trials, None)
        )
        if not (plan := next(plans, None)):
            break
        measure_rung(
            lab, plan, "defaults" if _is_plain(problem, plan) else label_of(plan, problem.grid)
        )
    return lab.trials[-1] if lab.trials else None


def measure_rung(lab: Lab, candidate: Candidate, label: str) -> Trial:
    return lab.run(Errand(candidate, Phase.RUNG, label, _ORDERS))


def _plans(problem: Problem, lab: Lab) -> Iterator[Plan]:
    """The defaults if they fit, or else what keeps the most on the GPUs without harm to output."""
    grid = problem.grid
    stock = problem.planner.place(grid.stock)
    if _is_plain(problem, stock) and not stock.excess_mib:
        yield stock
    moves = trades(problem, grid.around(grid.stock), lab.trials)
    openings = Openings(problem, Standings(problem, lab.trials), None)
    yield from openings.plans(move for move in moves if not is_lossy(move))
    yield stock


def _is_plain(problem: Problem, plan: Plan) -> bool:
    overflows = problem.grid.setting.gpus and plan.estimate.offloaded
    return plan.choices == problem.grid.stock and not overflows
