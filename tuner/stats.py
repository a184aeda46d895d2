"""Statistics for comparing two configurations, with each trial as one observation."""

import math
from collections.abc import Sequence
from statistics import NormalDist, correlation, fmean, median, stdev

from tuner.records import Gain

_BETWEEN_DAYS = 0.05
_ASSUMED_SCATTER = 0.1
_LEAST_OUTLIER = 0.08
_OUTLIER_DEVIATIONS = 5
"""The outlier limit in median absolute deviations. A normal sigma is about 1.5 of those."""


def paired_gain(
    pairs: Sequence[tuple[float, float]], risk: float = 0.05, pooled: bool = False
) -> Gain:
    """Return the ratio of the pairs' first speeds to their second, with a Student's t interval.

    Noise and drift scale a speed rather than add to it, so the test is on log ratios. If the pairs
    all ran in the same conditions they can be `pooled`, which doubles the degrees of freedom.
    """
    log_ratios, freedom = [math.log(new / old) for new, old in pairs], len(pairs) - 1
    mean, deviation = fmean(log_ratios), stdev(log_ratios)
    if pooled:
        deviation, freedom = math.hypot(*map(scatter, zip(*pairs, strict=True))), 2 * freedom
    margin = student_t(freedom, 1 - risk / 2) * deviation / math.sqrt(len(pairs))
    return Gain(
        ratio=math.exp(mean),
        low=math.exp(mean - margin),
        high=math.exp(mean + margin),
        pairs=len(pairs),
    )


def scatter(speeds: Sequence[float]) -> float:
    """Return the standard deviation of the speeds as a share of them, or 0 for a single speed."""
    return stdev(map(math.log, speeds)) if len(speeds) > 1 else 0


def is_clearly_slower(now: Sequence[float], before: Sequence[float], best_of: int = 1) -> bool:
    """Return True if `now` is slower by more than both scatter and day-to-day change explain.

    If `before` was picked as the `best_of` several days, it was probably a lucky one, so the risk
    is divided among them.
    """
    if not (now and before):
        return False
    freedom = len(now) + len(before) - 2
    squares = sum((len(side) - 1) * scatter(side) ** 2 for side in (now, before))
    margin = 2 * _ASSUMED_SCATTER
    if freedom:
        margin = student_t(freedom, 0.975) * math.sqrt(squares / freedom)
    widening = NormalDist().inv_cdf(0.025 / best_of) / NormalDist().inv_cdf(0.025)
    limit = max(_BETWEEN_DAYS, margin * math.sqrt(1 / len(now) + 1 / len(before)))
    return _level(before) - _level(now) > widening * limit


def find_decline(rounds: Sequence[Sequence[float]]) -> tuple[int, int] | None:
    """Return the index of a round that the last is clearly slower than, and where the fall began.

    Each round is its trials' scores. The last is compared with the best round of two or more
    trials, and with the one before it. A round that was itself such a decline becomes the new
    level, so that one loss is reported once.
    """
    levels, start, found = [_level(scores) if scores else math.nan for scores in rounds], 0, None
    for now in range(1, len(rounds)):
        confirmed = [index for index in range(start, now) if len(rounds[index]) > 1]
        best = max(confirmed, key=levels.__getitem__, default=now - 1)
        found = None
        if is_clearly_slower(rounds[now], rounds[now - 1]):
            found = now - 1, now
        elif is_clearly_slower(rounds[now], rounds[best], max(1, len(confirmed))):
            found = best, _start_of_fall(levels, best, now)
        start = now if found else start
    return found


def _start_of_fall(levels: Sequence[float], first: int, last: int) -> int:
    """Return the first lower point of the flat and then falling line that fits the levels best."""
    points = [index for index in range(first, last + 1) if not math.isnan(levels[index])]
    heights = [levels[index] for index in points]
    return min(
        points[1:], key=lambda bend: correlation([max(0, i - bend + 1) for i in points], heights)
    )


def _level(scores: Sequence[float]) -> float:
    return fmean(map(math.log, scores))


def spoiled_pairs(pairs: Sequence[tuple[float, float]]) -> list[int]:
    """Return the indexes of the pairs that hold an unusually slow trial: a third at most.

    A trial is compared only with others of its own configuration, so neither side is favoured.
    A pair that is slow on both sides is sound, as on a slower worker or after a slump.
    """
    sides = [[math.log(speed) for speed in side] for side in zip(*pairs, strict=True)]
    shortfalls = [[median(side) - speed for speed in side] for side in sides]
    # The median's own deviation is zero by construction, and would understate the noise.
    spread = median(sorted(abs(each) for side in shortfalls for each in side)[len(sides) :])
    worst = [max(pair) - max(0, min(pair)) for pair in zip(*shortfalls, strict=True)]
    limit = max(_LEAST_OUTLIER, _OUTLIER_DEVIATIONS * spread)
    spoiled = sorted((i for i, gap in enumerate(worst) if gap > limit), key=lambda i: -worst[i])
    return spoiled[: len(pairs) // 3]


def student_t(freedom: int, quantile: float) -> float:
    """Return a quantile of Student's t distribution with this many degrees of freedom."""
    from scipy.special import stdtrit  # It is slow to import, and most commands never need it.

    return float(stdtrit(freedom, quantile))
