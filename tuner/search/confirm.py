"""Deciding FINAL on fresh boots.

The leader of a search is partly its luckiest boot, so none of the search's figures is reported.
"""

from dataclasses import dataclass, field

from tuner.records import Gain, Phase, Status, Trial, Verdict
from tuner.search.lab import Lab, Problem
from tuner.search.proof import proof_of, prove, standings_at_depth, step_back
from tuner.search.schedule import PAIRS
from tuner.search.standings import TIE
from tuner.stats import paired_gain

_FEWEST_PAIRS = 2


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    boots: list[Trial]
    """FINAL's fresh boots."""
    proof: Trial | None
    baseline_boots: list[Trial] = field(default_factory=list)
    decode_gain: Gain | None = None
    prefill_gain: Gain | None = None


def conclude(problem: Problem, lab: Lab) -> Outcome | None:
    """None if nothing works. A failure on the way changes the standings, and we go round again."""
    while True:
        if step_back(problem, lab):
            continue
        standings = standings_at_depth(problem, lab)
        finalist, baseline = standings.finalist, standings.baseline
        if finalist is None:
            return None
        if not prove(problem, lab, finalist):
            continue
        if baseline and baseline is not finalist:
            outcome = _duel(problem, lab, finalist, baseline)
        else:
            outcome = _alone(problem, lab, finalist, is_baseline=baseline is finalist)
        if outcome:
            return outcome


def is_improvement(decode: Gain, prefill: Gain) -> bool:
    def confirmed(gain: Gain) -> bool:
        return gain.low > 1 and gain.ratio >= 1 + TIE

    return confirmed(decode) or (confirmed(prefill) and decode.ratio >= 1 - TIE)


def _alone(problem: Problem, lab: Lab, finalist: Trial, *, is_baseline: bool) -> Outcome | None:
    if not _fresh_boots(problem, lab, finalist) and not _boot(lab, finalist):
        return None
    boots, proof = _fresh_boots(problem, lab, finalist), proof_of(problem, lab, finalist)
    if is_baseline:
        return Outcome(Verdict.NO_GAIN, boots, proof, baseline_boots=boots)
    return Outcome(Verdict.BASELINE_FAILED, boots, proof)


def _duel(problem: Problem, lab: Lab, finalist: Trial, baseline: Trial) -> Outcome | None:
    # The baseline's boots against a finalist that failed are not neighbours of this one's.
    since = max((trial.id for trial in lab.trials if trial.status.failed), default=0)
    while True:
        new, old = (_fresh_boots(problem, lab, each, since) for each in (finalist, baseline))
        if len(new) == len(old):
            late = lab.seconds_left() < finalist.duration_s + baseline.duration_s
            if len(new) >= (_FEWEST_PAIRS if late else PAIRS):
                break
        # They take turns to go first, so that a steady drift favours neither.
        finalists_turn = len(new) < len(old) or (len(new) == len(old) and len(new) % 2 == 0)
        if not _boot(lab, finalist if finalists_turn else baseline):
            return None
    pairs = list(zip(new, old, strict=True))
    decode = paired_gain([(a.decode_tps, b.decode_tps) for a, b in pairs])
    prefill = paired_gain([(a.prefill_tps, b.prefill_tps) for a, b in pairs])
    if is_improvement(decode, prefill):
        return Outcome(
            Verdict.IMPROVED, new, proof_of(problem, lab, finalist), old, decode, prefill
        )
    if not prove(problem, lab, baseline):
        return None
    return Outcome(Verdict.NO_GAIN, old, proof_of(problem, lab, baseline), old, decode, prefill)


def _boot(lab: Lab, trial: Trial) -> bool:
    return lab.run(trial, Phase.CONFIRM, trial.label).status is Status.OK


def _fresh_boots(problem: Problem, lab: Lab, like: Trial, since: int = 0) -> list[Trial]:
    identity = problem.grid.identity
    return [
        trial
        for trial in lab.trials
        if trial.phase is Phase.CONFIRM
        and trial.id > since
        and identity(trial.params) == identity(like.params)
    ]
