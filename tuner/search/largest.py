"""Choosing the rungs of a ladder that looks for the largest context.

Each rung fills its context, which can take minutes. So the memory plan and the speeds so far say
where to look, and a rung on either side of the answer proves it.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from tuner.progress import Listener
from tuner.records import Ladder, Rung, Trial
from tuner.search.job import TuningJob
from tuner.search.ladder import first_plan
from tuner.units import format_count

_STEP = 1.05
"""The answer is proved once a rung at most this much larger has missed the goal."""
_GRID = 256
"""llama.cpp rounds a context up to a multiple of this."""
_GUESSES = 5
"""After so many rungs, the plan or the line of speeds is taken to be wrong, and halving is used."""
_FIRST_TIMED, _LEAP = 4096, 4
"""A speed goal is approached from a context that is quick to fill, by this factor at first."""
_AIM = 0.98
"""A little under the estimate, so that this rung should pass and the next step up should not."""


def at_context(job: TuningJob, ctx: int, neighbours: Sequence[Trial]) -> TuningJob:
    """Return the model's job at another context."""
    changed = {
        "name": f"{job.spec.model_name}@{format_count(ctx)}",
        "ctx": ctx,
        "prompt_tokens": min(job.spec.prompt_tokens, ctx // 2),
    }
    engine = replace(job.engine, spec=job.spec.model_copy(update=changed), listener=Listener())
    return TuningJob(engine, neighbours=[t for t in neighbours if t.job != changed["name"]])


def next_context(job: TuningJob, ladder: Ladder, trials: Sequence[Trial]) -> int | None:
    """Return the context to measure next, or None once the answer is proved.

    `job` is the model at the most that it was trained for, and `trials` are its rungs' so far.
    """
    (good, bad), most = ladder.largest(job.spec.model_name), job.spec.ctx
    rows = [row for row in ladder.rows if row.model == job.spec.model_name]
    least = _step_up(good.ctx) if good else _GRID * math.ceil(4 * job.spec.gen_tokens / _GRID)
    low = min(least, most)
    if (good and good.ctx == most) or (bad and bad.ctx <= low):
        return None
    high = max(low, _step_down(bad.ctx)) if bad else most
    is_unforeseen = bad and bad.has_unforeseen_failure
    if is_unforeseen and not good:  # It may fail at any size, which the smallest shows soonest.
        return low
    if bad and (is_unforeseen or len(rows) >= _GUESSES):
        guess = math.sqrt(low * high)
    else:
        guess = _speed_estimate(rows, ladder.min_tps, good, bad) if ladder.min_tps else math.inf
    sizes = [*range(low, high, _GRID), high]
    sizes = [size for size in sizes if size <= max(low, guess)]
    if _should_fit(job, sizes[-1], trials):
        return sizes[-1]
    too_large = bisect_left(sizes, True, key=lambda size: not _should_fit(job, size, trials))
    return sizes[max(0, too_large - 1)]


def _should_fit(job: TuningJob, ctx: int, trials: Sequence[Trial]) -> bool:
    """Return True if the plan has room for the context: on the GPUs, unless speed is the goal."""
    plan = first_plan(at_context(job, ctx, trials), surely=True)
    return not plan.excess_mib and bool(job.settings.min_tps or not plan.estimate.offloaded)


def _speed_estimate(
    rows: Sequence[Rung], min_tps: float, good: Rung | None, bad: Rung | None
) -> float:
    """Return where the speed should fall to `min_tps`. A token's time is linear in the context."""
    token_s = {row.ctx: 1 / row.decode_tps for row in rows if row.decode_tps}
    if not token_s:
        return _FIRST_TIMED
    near, far = min(token_s), max(token_s)
    if good and bad and bad.ctx in token_s:
        near, far = good.ctx, bad.ctx
    if token_s[far] <= token_s[near]:
        return far * _LEAP if good else near / _LEAP
    crossing = near + (far - near) * (1 / min_tps - token_s[near]) / (token_s[far] - token_s[near])
    return min(_AIM * crossing, far * _LEAP**2)


def _step_up(ctx: int) -> int:
    return _GRID * max(ctx // _GRID + 1, int(ctx * _STEP) // _GRID)


def _step_down(ctx: int) -> int:
    return _GRID * min((ctx - 1) // _GRID, math.ceil(ctx / _STEP / _GRID))
