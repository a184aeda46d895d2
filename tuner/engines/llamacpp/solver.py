"""Finding the layout that keeps the most of a model on the GPUs."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tuner.engines.llamacpp.footprint import Footprint, Layout, gpu_usage_mib
from tuner.engines.llamacpp.knobs import PACKED, splits_tensors
from tuner.engines.llamacpp.rules import parse_shares
from tuner.records import Params
from tuner.space.knobs import AUTO

_BALANCING_STEPS = 10
_NEARLY_EQUAL = 0.9


@dataclass(frozen=True)
class Constraints:
    """The constraints on a layout. The solver chooses each field that is None."""

    ngl: int | None = None
    n_cpu_ffn: int | None = None
    shares: tuple[float, ...] | None = None
    packed: bool = False
    """Whether to fill the GPUs in order, rather than evenly."""
    by_tensor: bool = False

    @classmethod
    def of(cls, params: Params) -> "Constraints":
        ngl, n_cpu_ffn = params["ngl"], params.get("nCpuMoe", params.get("nCpuFfn", 0))
        return cls(
            ngl=None if ngl == AUTO else int(ngl),
            n_cpu_ffn=None if n_cpu_ffn == AUTO else int(n_cpu_ffn),
            shares=parse_shares(params.get("tensorSplit")),
            packed=params.get("tensorSplit") == PACKED,
            by_tensor=splits_tensors(params),
        )


def stated_layout(footprint: Footprint, params: Params, gpu_count: int) -> Layout:
    """Return the layout of params that have nothing left to solve."""
    return closest(footprint, Constraints.of(params), [math.inf] * gpu_count)


def solve(
    footprint: Footprint, constraints: Constraints, budgets_mib: Sequence[float]
) -> Layout | None:
    """Return the layout of the first offload step that fits the budgets, or None if none does."""

    def fits(step: tuple[int, int]) -> bool:
        if not (constraints.shares or constraints.by_tensor):
            return _fill(footprint, budgets_mib, *step) is not None
        layout = _arrange(footprint, constraints, budgets_mib, *step)
        usage = gpu_usage_mib(footprint, layout) if layout else []
        return all(used <= budget for used, budget in zip(usage, budgets_mib, strict=True))

    steps = list(offload_steps(footprint, constraints))
    # The first step down costs a staging buffer, and a given split can move a layer onto a full
    # GPU. Apart from that, if one step fits then so do all later ones.
    if constraints.shares or fits(steps[0]):
        step = next(filter(fits, steps), None)
    else:
        step = next(iter(steps[bisect_left(steps, True, lo=1, key=fits) :]), None)
    return _arrange(footprint, constraints, budgets_mib, *step) if step else None


def closest(footprint: Footprint, constraints: Constraints, budgets_mib: Sequence[float]) -> Layout:
    """Return the layout of the last offload step that overflows each GPU as little as it can."""
    *_, (ngl, n_cpu_ffn) = offload_steps(footprint, constraints)
    extra_mib = 0.0
    while True:
        stretched = [budget + extra_mib for budget in budgets_mib]
        if layout := _arrange(footprint, constraints, stretched, ngl, n_cpu_ffn):
            return layout
        extra_mib = max(1, extra_mib * 1.5)


def offload_steps(footprint: Footprint, constraints: Constraints) -> Iterator[tuple[int, int]]:
    """Yield each (ngl, n_cpu_ffn) to try, fastest first.

    Every layer moves its experts to the CPU before any whole layer moves.
    """
    total = len(footprint.layers)
    top = total if constraints.ngl is None else min(constraints.ngl, total)
    cpu_ffn_counts = range(total) if constraints.n_cpu_ffn is None else [constraints.n_cpu_ffn]
    for n_cpu_ffn in cpu_ffn_counts:
        yield top, n_cpu_ffn
    if constraints.ngl is None:
        for ngl in reversed(range(total)):
            yield ngl, cpu_ffn_counts[-1]


def _arrange(
    footprint: Footprint,
    constraints: Constraints,
    budgets: Sequence[float],
    ngl: int,
    n_cpu_ffn: int,
) -> Layout | None:
    """Return one offload step divided among the GPUs, or None if the solver finds no split."""
    if constraints.shares or constraints.by_tensor:
        shares = constraints.shares or _tensor_shares(budgets)
        counts = footprint.counts_for(ngl, shares)
        return Layout(ngl, n_cpu_ffn, counts, shares if constraints.by_tensor else None)
    if (fullest := _fill(footprint, budgets, ngl, n_cpu_ffn)) is None:
        return None
    low, high = 0.0, 1.0
    for _ in range(0 if constraints.packed or len(budgets) < 2 else _BALANCING_STEPS):
        degree = (low + high) / 2
        if evener := _fill(footprint, [degree * budget for budget in budgets], ngl, n_cpu_ffn):
            fullest, high = evener, degree
        else:
            low = degree
    return Layout(ngl, n_cpu_ffn, fullest)


def _fill(
    footprint: Footprint, budgets: Sequence[float], ngl: int, n_cpu_ffn: int
) -> tuple[int, ...] | None:
    """Return each GPU's layer count when the GPUs are filled in order, or None on overflow.

    Each GPU takes consecutive layers, so filling them in turn finds a fit if any exists.
    """

    def needs_mib(position: int, start: int, stop: int) -> float:
        return footprint.gpu_mib(position, range(start, stop), ngl, n_cpu_ffn)

    layers = footprint.on_gpus(ngl)
    start, counts = layers.start, []
    for position, budget in enumerate(budgets):
        needs = partial(needs_mib, position, start)
        if (count := bisect_right(range(start, layers.stop + 1), budget, key=needs) - 1) < 0:
            return None
        counts.append(count)
        start += count
    return tuple(counts) if start == layers.stop else None


def _tensor_shares(budgets: Sequence[float]) -> tuple[float, ...]:
    """Return the shares for a split by tensor: even if the budgets are close, else in proportion.

    Every tensor rounds an uneven split the same way, so the error adds up.
    """
    if min(budgets) <= 0 or min(budgets) >= _NEARLY_EQUAL * max(budgets):
        return (1.0,) * len(budgets)
    return tuple(float(max(1, round(16 * budget / sum(budgets)))) for budget in budgets)
