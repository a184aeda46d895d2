"""Deciding FINAL on fresh boots.

The leader of a search is partly its luckiest boot, so none of the search's figures is reported.
"""

from dataclasses import dataclass, field
from statistics import fmean

from tuner.records import Gain, Objective, Phase, Status, Trial, Verdict
from tuner.search import schedule
from tuner.search.lab import Errand, Lab, Problem
from tuner.search.pairing import Pairing, fresh_boots
from tuner.search.proof import proof_of, prove, standings_at_depth, step_back
from tuner.search.speeds import Entry, Speeds
from tuner.search.standings import TIE, Standings
from tuner.stats import highest_ratio, paired_gain, scatter, spoiled_pairs

_MOST_SPOILED_PAIRS = 2
LOOKS = range(schedule.FEWEST_PAIRS, schedule.MOST_PAIRS + 1, 2)
RISK_AT_A_LOOK = 0.02
"""Each look is another chance of a false gain. Over the three, this comes to just under 5%."""
_BOOTS_TO_GAUGE_NOISE = 3


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    boots: list[Trial]
    """FINAL's fresh boots."""
    proof: Trial | None
    baseline_boots: list[Trial] = field(default_factory=list)
    gains: dict[Objective, Gain] = field(default_factory=dict)
    could_have_missed: float | None = None


def conclude(problem: Problem, lab: Lab) -> Outcome | None:
    """None if nothing works. A failure on the way changes the standings, and we go round again."""
    while True:
        while check := lab.due_check():
            lab.start(*check)
            lab.wait()
        if step_back(problem, lab):
            continue
        standings = standings_at_depth(problem, lab)
        finalist, baseline = standings.finalist, standings.baseline
        if finalist is None:
            return None
        if not prove(problem, lab, finalist.trial):
            continue
        if baseline and baseline is not finalist:
            outcome = _duel(problem, lab, finalist.trial, baseline.trial)
        else:
            outcome = _alone(problem, lab, standings, finalist)
        if outcome:
            return outcome


def is_improvement(gains: dict[Objective, Gain], objective: Objective) -> bool:
    def confirmed(gain: Gain) -> bool:
        return gain.low > 1 and gain.ratio >= 1 + TIE

    ties = objective is Objective.DECODE and gains[objective].ratio >= 1 - TIE
    return confirmed(gains[objective]) or (ties and confirmed(gains[Objective.PREFILL]))


def _alone(problem: Problem, lab: Lab, standings: Standings, finalist: Entry) -> Outcome | None:
    trial, kept = finalist.trial, finalist is standings.baseline
    rivals = [
        entry.score
        for entry in standings.entries.values()
        if kept and entry is not finalist and not standings.sacrifices_prefill(entry)
    ]
    while len(boots := fresh_boots(problem, lab.trials, trial)) < _wanted(
        problem, boots, bool(rivals)
    ):
        if boots and lab.seconds_left() < trial.duration_s:
            break
        missing = _wanted(problem, boots, bool(rivals)) - len(boots)
        if any(b.status is not Status.OK for b in lab.run_together(_fresh(trial), missing)):
            return None
    proof = proof_of(problem, lab, trial)
    if not kept:
        return Outcome(Verdict.BASELINE_FAILED, boots, proof)
    scores = [standings.speeds.score(boot) for boot in (trial, *boots)]
    missed = max(0, highest_ratio(max(rivals), scores) - 1) if rivals else None
    return Outcome(Verdict.NO_GAIN, boots, proof, boots, could_have_missed=missed)


def _wanted(problem: Problem, boots: list[Trial], has_rivals: bool) -> int:
    """More than one boot only where something hangs on their scatter."""
    if past := problem.past:
        scores = [boot.score(problem.settings.objective) for boot in boots]
        usual = 1 - 2 * max(TIE, scatter(past.scores))
        suspect = scores and fmean(scores) < usual * fmean(past.scores)
        return _BOOTS_TO_GAUGE_NOISE if suspect else 1
    return _BOOTS_TO_GAUGE_NOISE if has_rivals else 1


def _duel(problem: Problem, lab: Lab, finalist: Trial, baseline: Trial) -> Outcome | None:
    objective = problem.settings.objective
    for wanted in LOOKS:
        if not (pairs := _pairs(problem, lab, finalist, baseline, wanted)):
            return None
        gains = {
            each: paired_gain([(n.score(each), o.score(each)) for n, o in pairs], RISK_AT_A_LOOK)
            for each in (objective, Objective.DECODE, Objective.PREFILL)
        }
        if is_improvement(gains, objective) or not _is_promising(gains, objective):
            break
    new, old = map(list, zip(*pairs, strict=True))
    if is_improvement(gains, objective):
        return Outcome(Verdict.IMPROVED, new, proof_of(problem, lab, finalist), old, gains)
    if not prove(problem, lab, baseline):
        return None
    missed = max(0, gains[objective].high - 1)
    return Outcome(Verdict.NO_GAIN, old, proof_of(problem, lab, baseline), old, gains, missed)


def _is_promising(gains: dict[Objective, Gain], objective: Objective) -> bool:
    """Whether it would be an improvement if more pairs only narrowed the intervals."""
    certain = {each: gain.model_copy(update={"low": gain.ratio}) for each, gain in gains.items()}
    return is_improvement(certain, objective)


def _pairs(
    problem: Problem, lab: Lab, finalist: Trial, baseline: Trial, wanted: int
) -> list[tuple[Trial, Trial]]:
    """Boot until there are that many sound pairs, or the time is up. Empty if a boot fails."""
    # The baseline's boots against a finalist that failed are not neighbours of this one's.
    since = max((trial.id for trial in lab.trials if trial.status.failed), default=0)
    speeds = Speeds(problem, lab.trials)
    while True:
        pairing = Pairing(problem, lab, finalist, baseline, since)
        pairs, short = pairing.pairs, wanted - len(pairing.pairs)
        if len(pairs) >= schedule.PAIRS_WHEN_LATE:
            late = lab.seconds_left() < 1.1 * sum(boot.duration_s for boot in pairs[-1])
            pairs = _unspoiled(pairs, speeds)
            short = 0 if late else wanted - len(pairs)
        if step := pairing.next_boot(short):
            lab.start(_fresh(step[0]), step[1])
        elif not lab.running():
            return pairs[:wanted]
        elif lab.wait().status is not Status.OK:
            lab.drain()
            return []


def _unspoiled(pairs: list[tuple[Trial, Trial]], speeds: Speeds) -> list[tuple[Trial, Trial]]:
    """One burst from a neighbour would otherwise widen the interval past any gain."""
    spoiled = spoiled_pairs([(speeds.score(new), speeds.score(old)) for new, old in pairs])
    dropped = spoiled[: min(_MOST_SPOILED_PAIRS, len(pairs) - schedule.PAIRS_WHEN_LATE)]
    return [pair for index, pair in enumerate(pairs) if index not in dropped]


def _fresh(trial: Trial) -> Errand:
    return Errand(trial, Phase.CONFIRM, trial.label)
