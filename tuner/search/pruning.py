"""Judging, mid-request, how a trial compares with the leader."""

from tuner.records import Progress, Settings, Stage, Trial

SLOWEST_PACE = 0.6
"""Well below what noise does to a boot, so that a possible winner is not cut."""
_PREFILL_ALLOWANCE = 3
"""Decode is the objective, so prefill may lag this many times more before it ends a trial."""
_LEAST_S = 1.2
_LEAST_TOKENS_DUE = 8


def pace(progress: Progress, leader: Trial, settings: Settings) -> float | None:
    """The most that the trial's speed can be, as a share of the leader's. None if too early.

    The warm-up counts: its context is short, so the timed decode can only be slower.
    """
    if progress.elapsed_s < _LEAST_S:
        return None
    if progress.stage is Stage.PREFILL and not settings.allow_slow_prefill:
        return _PREFILL_ALLOWANCE * progress.tokens / progress.elapsed_s / leader.prefill_tps
    due = leader.decode_tps * progress.elapsed_s
    if progress.stage in (Stage.WARM_UP, Stage.DECODE) and due >= _LEAST_TOKENS_DUE:
        return (progress.tokens + 1) / due
    return None


def slowness(progress: Progress, leader: Trial) -> str:
    speed = progress.tokens / progress.elapsed_s
    if progress.stage is Stage.PREFILL:
        return f"prefill under {speed:.0f} tok/s, against {leader.prefill_tps:.0f}"
    return f"decoding at {speed:.1f} tok/s, against {leader.decode_tps:.1f}"
