"""Comparing two configurations, one boot being one observation."""

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev

from scipy.special import stdtrit

from tuner.records import Gain

_LEAST_BURST = 0.08
_BURST_DEVIATIONS = 8
"""In median absolute deviations, of which a normal distribution's sigma is about 1.5."""


def paired_gain(pairs: Sequence[tuple[float, float]], risk: float = 0.05) -> Gain:
    """The first speed of each pair over the second, with a Student's t interval.

    Noise and drift scale a speed rather than add to it, so the test is on log ratios.
    """
    log_ratios = [math.log(new / old) for new, old in pairs]
    mean = fmean(log_ratios)
    margin = (
        float(stdtrit(len(pairs) - 1, 1 - risk / 2)) * stdev(log_ratios) / math.sqrt(len(pairs))
    )
    return Gain(
        ratio=math.exp(mean),
        low=math.exp(mean - margin),
        high=math.exp(mean + margin),
        pairs=len(pairs),
    )


def highest_ratio(one_boot: float, others: Sequence[float]) -> float:
    """The top of the 95% interval for one boot's configuration over another's, if equally noisy."""
    logs = [math.log(speed) for speed in others]
    margin = float(stdtrit(len(logs) - 1, 0.975)) * stdev(logs) * math.sqrt(1 + 1 / len(logs))
    return one_boot * math.exp(margin - fmean(logs))


def spoiled_pairs(pairs: Sequence[tuple[float, float]]) -> list[int]:
    """The pairs in which one boot was far slower than its configuration's others, worst first.

    Each side is compared with itself alone, so this cannot favour either.
    """
    sides = [[math.log(speed) for speed in side] for side in zip(*pairs, strict=True)]
    shortfalls = [[median(side) - speed for speed in side] for side in sides]
    # The median's own deviation is zero by construction, and would understate the noise.
    spread = median(sorted(abs(each) for side in shortfalls for each in side)[len(sides) :])
    worst = [max(pair) for pair in zip(*shortfalls, strict=True)]
    limit = max(_LEAST_BURST, _BURST_DEVIATIONS * spread)
    return sorted((i for i, gap in enumerate(worst) if gap > limit), key=lambda i: -worst[i])
