"""Comparing two configurations, one boot being one observation."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from scipy.special import stdtrit

from tuner.records import Gain


def paired_gain(pairs: Sequence[tuple[float, float]]) -> Gain:
    """The first speed of each pair over the second, with a Student's t interval.

    Noise and drift scale a speed rather than add to it, so the test is on log ratios.
    """
    log_ratios = [math.log(new / old) for new, old in pairs]
    mean = fmean(log_ratios)
    margin = float(stdtrit(len(pairs) - 1, 0.975)) * stdev(log_ratios) / math.sqrt(len(pairs))
    return Gain(
        ratio=math.exp(mean),
        low=math.exp(mean - margin),
        high=math.exp(mean + margin),
        pairs=len(pairs),
    )
