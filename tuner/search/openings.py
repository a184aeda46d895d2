"""The informed candidates that are tried before the sampler is asked for any.

Most knobs are flat and a few are cliffs. So one thing is changed at a time, always on the best
configuration so far, starting with what usually matters most.
"""

from collections.abc import Iterator, Sequence
from itertools import product

from tuner.placement.planner import Plan
from tuner.records import Candidate, Params, Value
from tuner.search.lab import Problem
from tuner.search.screening import lacked_memory
from tuner.space.grid import Grid, Point
from tuner.space.knobs import BUILTINS, PACKED, kv_bits

_ATTENTION = ("flashAttn", "ctk", "ctv")
_PLACEMENT = ("devices", "splitMode", "nCpuMoe", "nCpuFfn", "ngl", "moeCacheMib")
_USUALLY_FLAT = ("tensorSplit", "t", "tb", "b", "loadMode", "defragThold", "overrideTensor")
_VALUES_PER_KNOB = 4
_TRADES = 2


def baseline_plan(problem: Problem) -> Plan:
    """The build's defaults, which include its own choice of placement where it can make one."""
    fitted = problem.planner.fitted(stock=True)
    if fitted and not fitted.excess_mib:
        return fitted
    return problem.planner.place(problem.grid.stock)


def openings(
    problem: Problem, earlier: Sequence[Candidate], leader: Candidate | None
) -> Iterator[Plan]:
    """In order of promise. Some will be repeats or too large, which is for the caller to see."""
    grid, planner = problem.grid, problem.planner
    if fitted := planner.fitted(stock=False):
        yield fitted
    centre = grid.around(leader.choices if leader else grid.stock)
    here = next(grid.outward_from(centre))
    yield from placements(problem, here)
    centre = grid.around(here)
    moves = _moves(grid, computes_on_cpu=not leader or bool(leader.estimate.offloaded))
    if not leader or (leader.estimate.offloaded and grid.setting.gpus):
        moves = trades(problem, centre)[: _TRADES if leader else None] + moves
    # A move that ran out of memory is still open, since it can now be placed better.
    settled = [each for each in earlier if not lacked_memory(each)] if leader else []
    for move in moves:
        choices = grid.settle({**centre, **move})
        if choices and not any(_shows(grid, each, move) for each in settled):
            yield from placements(problem, choices)


def placements(problem: Problem, choices: Params) -> Iterator[Plan]:
    plan = problem.planner.place(choices)
    if plan.estimate.offloaded and (long_shot := problem.planner.long_shot(choices)):
        yield long_shot
    yield plan


def trades(problem: Problem, centre: Point) -> list[Point]:
    """Batch sizes and KV types by how much of the model they keep on the GPUs.

    Of several that keep the same, only the one that gives up the least is listed.
    """
    grid, ranked = problem.grid, []
    batches = [{"ub": ub} for ub in _spread(grid.choices.get("ub", ()), most=8)] or [{}]
    for batch, attention in product(batches, _attention_moves(grid)):
        move = {**batch, **attention}
        if choices := grid.settle({**centre, **move}):
            plan = problem.planner.place(choices, roughly=True)
            stated = grid.setting.defaults | choices
            precision = kv_bits(stated["ctk"]) + kv_bits(stated["ctv"])
            # Without a GPU there is nothing to keep on it, and the trade is for host RAM.
            need = plan.estimate.offloaded if grid.setting.gpus else plan.estimate.host
            cost = (stated.get("flashAttn") == "off", -min(512, int(stated["ub"])), -precision)
            ranked.append(((plan.excess_mib, need), cost, move))
    best: dict[tuple[int, float], Point] = {}
    for outcome, _, move in sorted(ranked, key=lambda entry: entry[:2]):
        best.setdefault(outcome, move)
    return list(best.values())


def _moves(grid: Grid, *, computes_on_cpu: bool) -> list[Point]:
    added_by_user = [name for name in grid.choices if name not in BUILTINS]
    threads = ["t"] if computes_on_cpu else []
    order = dict.fromkeys([*_PLACEMENT, *threads, "ub", *added_by_user, *_USUALLY_FLAT])
    singles = [{name: value} for name in order for value in _spread(grid.choices.get(name, ()))]
    return [*_packing_moves(grid), *_attention_moves(grid), *singles]


def _packing_moves(grid: Grid) -> list[Point]:
    """Of unlike cards the faster gains by being filled first. It is usually the larger."""
    if PACKED not in grid.choices.get("tensorSplit", ()):
        return []
    orders = [grid.pins.get("devices"), *grid.choices.get("devices", ())]
    gpus = {order: grid.gpus_of({"devices": order} if order else {}) for order in orders}
    whole = [order for order in gpus if len(gpus[order]) == len(gpus[orders[0]])]
    whole.sort(key=lambda order: -gpus[order][0].device.total_mib)
    return [{"devices": order, "tensorSplit": PACKED} for order in whole]


def _attention_moves(grid: Grid) -> list[Point]:
    """K and V of unlike types are left to the sampler: most GPU builds have no kernel for them."""
    names = [name for name in _ATTENTION if name in grid.choices]
    moves: list[Point] = []
    for values in product(*(grid.choices[name] for name in names)):
        move = dict(zip(names, values, strict=True))
        both_free = {"ctk", "ctv"} <= move.keys()
        if not both_free or move["ctk"] == move["ctv"] or move.get("flashAttn") == "off":
            moves.append(move)
    return moves


def _spread(values: Sequence[Value | None], most: int = _VALUES_PER_KNOB) -> list[Value | None]:
    """Of a long range, the ends and a few between. Larger numbers come first."""
    numbers = sorted((v for v in values if isinstance(v, int | float)), reverse=True)
    if len(numbers) > most + 1:
        numbers = [numbers[step * (len(numbers) - 1) // (most - 1)] for step in range(most)]
    return [*numbers, *(v for v in values if not isinstance(v, int | float))]


def _shows(grid: Grid, candidate: Candidate, move: Point) -> bool:
    """Whether the candidate already has the move in it."""
    moved = grid.settle({**candidate.choices, **move})
    return moved is not None and grid.identity(moved) == grid.identity(candidate.choices)
