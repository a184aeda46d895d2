"""Judging, mid-request, how a trial compares with the leader."""

from tuner.records import Objective, Progress, Settings, Stage, Trial

SLOWEST_PACE = 0.6
"""Well below what noise does to a boot, so that a possible winner is not cut."""
_ALLOWANCE = 3
"""A speed that is not the objective may lag this many times more before it ends a trial."""
_LEAST_S = 1.2
_LEAST_TOKENS_DUE = 8


def pace(progress: Progress, leader: Trial, settings: Settings) -> float | None:
    """The most that the trial's speed can be, as a share of the leader's. None if too early.

    The warm-up counts: its context is short, so the timed decode can only be slower. Not so if
    the leader drafts, since its filler text gives nothing to draft.
    """
    if progress.elapsed_s < _LEAST_S or (
        progress.stage is Stage.WARM_UP and leader.samples[0].kind
    ):
        return None
    objective = settings.objective
    if progress.stage is Stage.PREFILL:
        if objective in (Objective.PREFILL, Objective.TURN):
            allowed_s = leader.turn_s if objective is Objective.TURN else leader.samples[0].ttft_s
            return allowed_s / progress.elapsed_s
        share = progress.tokens / progress.elapsed_s / leader.prefill_tps
        return None if settings.allow_slow_prefill else _ALLOWANCE * share
    # A leader that drafts is faster on some prompts than on others.
    due = min(leader.decode_speeds) * progress.elapsed_s
    if progress.stage in (Stage.WARM_UP, Stage.DECODE) and due >= _LEAST_TOKENS_DUE:
        return (progress.tokens + 1) / due * (1 if objective is Objective.DECODE else _ALLOWANCE)
    return None


def slowness(progress: Progress, leader: Trial) -> str:
    speed = progress.tokens / progress.elapsed_s
    if progress.stage is Stage.PREFILL:
        return f"prefill under {speed:.0f} tok/s, against {leader.prefill_tps:.0f}"
    return f"decoding at {speed:.1f} tok/s, against {leader.decode_tps:.1f}"
