"""Choosing FINAL, and confirming it in fresh trials.

The leader of a search is partly its luckiest trial, so none of the search's figures is reported.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from statistics import fmean

from tuner.records import Candidate, Final, Gain, Label, Objective, Phase, Status, Trial, Verdict
from tuner.search import budget
from tuner.search.candidates import Candidates
from tuner.search.executor import Executor, TrialRequest
from tuner.search.explain import explain
from tuner.search.job import TuningJob, sound_reference
from tuner.search.loop import search_further
from tuner.search.model import objective_weights
from tuner.search.pairs import (
    LEAST_GAIN,
    Pair,
    fresh_trials,
    gains_of,
    is_improvement,
    is_promising,
    next_look,
    run_pairs,
)
from tuner.search.ranking import Ranking
from tuner.search.reference import kl_limit, noise_floor
from tuner.search.sampler import Chooser
from tuner.search.validate import validate, validation_of
from tuner.stats import scatter
from tuner.store.results import peak_vram, summarise

_DEEP_SLUMP = 0.75
"""The share of its speed below which a machine gets even a near rival of the leader pruned."""
_TRIALS_TO_SHOW_A_LOSS = 3
"""The fewest whose scatter can tell a retune that its FINAL is slower than the last."""


@dataclass(frozen=True)
class Outcome:
    """The verdict of confirmation, and the trials behind it."""

    verdict: Verdict
    trials: list[Trial]
    """FINAL's confirmation trials."""
    validation: Trial | None
    baseline_trials: list[Trial] = field(default_factory=list)
    gains: dict[Objective, Gain] = field(default_factory=dict)
    could_have_missed: float | None = None


def choose_final(job: TuningJob, executor: Executor) -> Outcome | None:
    """Validate and confirm the finalist. Return None if nothing works.

    A failure or a slump on the way changes what the search knows, so the search then goes on.
    """
    while True:
        while check := executor.due_check():
            executor.start(*check)
            executor.wait()
        ranking = Ranking(job, executor.trials)
        finalist, baseline = _finalist(ranking), ranking.baseline
        if finalist is None:
            return None
        outcome = None
        if baseline and finalist is not baseline:
            outcome = _compare_paired(executor, ranking, finalist)
        elif validate(executor, ranking, finalist):
            outcome = _confirm_alone(job, executor, finalist, is_baseline=bool(baseline))
        if outcome and not _may_have_pruned_in_a_slump(ranking, outcome):
            return outcome
        if not search_further(job, executor) and outcome:
            return outcome


def _may_have_pruned_in_a_slump(ranking: Ranking, outcome: Outcome) -> bool:
    """Return True if trials were pruned, and the baseline has since been much slower every time."""
    job, objective = ranking.job, ranking.job.settings.objective
    if not (ranking.pruned and (fresh := outcome.baseline_trials)):
        return False
    first = next(
        trial for trial in ranking.trials if trial.samples and job.is_same(trial, fresh[0])
    )
    return max(trial.score(objective) for trial in fresh) < _DEEP_SLUMP * first.score(objective)


def _best(ranking: Ranking) -> Candidate | None:
    return Chooser(ranking, Candidates(ranking)).finalist()


def _finalist(ranking: Ranking) -> Candidate | None:
    """Return the best configuration, or the baseline if that one's lead is not worth testing."""
    best, baseline = _best(ranking), ranking.baseline
    if not (best and baseline) or validation_of(ranking.job, ranking.trials, best):
        return best
    return best if best is not baseline and is_promising(ranking, best, pairs=0) else baseline


def _confirm_alone(
    job: TuningJob, executor: Executor, finalist: Candidate, *, is_baseline: bool
) -> Outcome | None:
    """Time a finalist that has no baseline to beat, or is the baseline. None if it fails."""
    while True:
        trials = fresh_trials(job, executor.trials, finalist)[0]
        missing = _trials_wanted(job, trials) - len(trials)
        if missing <= 0 or (trials and executor.seconds_left() < budget.trial_s(trials[-1])):
            break
        request = TrialRequest(finalist, Phase.CONFIRM, job.label(finalist))
        if any(each.status is not Status.OK for each in executor.run_together(request, missing)):
            return None
    validation = validation_of(job, executor.trials, finalist)
    if not is_baseline:
        return Outcome(Verdict.BASELINE_FAILED, trials, validation)
    ranking = Ranking(job, executor.trials)
    forecast = ranking.model.forecast([*ranking.working, *ranking.pruned])
    lead, sd = forecast.against(0, objective_weights(job, forecast.speeds[:, 0]))
    highest = (lead + 1.96 * sd)[ranking.chance_within_guard(forecast) >= 0.5][1:]
    missed = max(0, math.expm1(highest.max())) if highest.size else None
    return Outcome(Verdict.NO_GAIN, trials, validation, trials, could_have_missed=missed)


def _trials_wanted(job: TuningJob, trials: list[Trial]) -> int:
    """Return how many trials to confirm with: one, unless a retune may have to report a loss."""
    if not (job.warm_start and trials):
        return 1
    before, scores = job.warm_start.scores, [t.score(job.settings.objective) for t in trials]
    is_suspect = fmean(scores) < (1 - 2 * max(2 * LEAST_GAIN, scatter(before))) * fmean(before)
    return _TRIALS_TO_SHOW_A_LOSS if is_suspect else 1


def _compare_paired(executor: Executor, ranking: Ranking, finalist: Candidate) -> Outcome | None:
    """Compare the finalist with the baseline in pairs. Return None if the choice must be remade."""
    job, baseline, objective = ranking.job, ranking.baseline, ranking.job.settings.objective
    if not (baseline and validate(executor, ranking, finalist)):
        return None
    pairs: list[Pair] = []
    while not pairs or is_promising(ranking, finalist, len(pairs)):
        wanted = next_look(len(pairs), len(executor.workers()))
        best = _best(ranking := Ranking(job, executor.trials))
        if not (ranking.baseline and best and job.is_same(best, finalist)):
            return None
        if not (pairs := run_pairs(executor, finalist, baseline, wanted)):
            return None
        gains, ranking = gains_of(job, pairs), Ranking(job, executor.trials)
        # An interval that spans a factor of two has met a disturbance, and says too little.
        is_telling = gains[objective].high < 2 * gains[objective].low
        if (is_improvement(job, gains) and is_telling) or len(pairs) < wanted:
            break
    new, old = map(list, zip(*pairs, strict=True))
    if is_improvement(job, gains):
        return Outcome(
            Verdict.IMPROVED, new, validation_of(job, ranking.trials, finalist), old, gains
        )
    if not validate(executor, ranking, baseline):
        return None
    validation, missed = validation_of(job, executor.trials, baseline), gains[objective].high - 1
    return Outcome(Verdict.NO_GAIN, old, validation, old, gains, max(0, missed))


def final_record(job: TuningJob, outcome: Outcome, trials: Sequence[Trial]) -> Final:
    """Return the outcome as it is saved in final.json."""
    fresh, validation, baseline = outcome.trials, outcome.validation, outcome.baseline_trials
    fields = dict(summarise(fresh, Label.FINAL))
    if validation:  # The peak that matters in service is the one at full context.
        fields["vram"], fields["vram_total"] = peak_vram([*fresh, validation])
    reference = sound_reference(trials) or (job.warm_start.reference if job.warm_start else None)
    at_depth = validation.full_context if validation else None
    ranking = Ranking(job, trials)
    held_back, gain = ranking.held_back(), outcome.gains.get(job.settings.objective)
    beaten = next(iter(baseline or [t for t in trials if t.phase is Phase.BASELINE]), None)
    is_confirmed = outcome.verdict is Verdict.IMPROVED
    kl, generates = validation.kl if validation else None, job.settings.objective.generates
    return Final(
        **fields,
        command=fresh[0].command,
        env=fresh[0].env,
        validated_ctx=job.spec.ctx if at_depth else None,
        full_context_tps=round(at_depth.decode_tps, 2) if at_depth else None,
        verdict=outcome.verdict,
        baseline=summarise(baseline, Label.BASELINE) if baseline else None,
        kl=kl,
        similarity=None if generates or kl is None else round(1 - kl, 5),
        serves=job.settings.serves,
        kl_floor=noise_floor(job, trials),
        kl_limit=kl_limit(job, trials),
        objective=job.settings.objective,
        gain=gain,
        decode_gain=outcome.gains.get(Objective.DECODE) if generates else None,
        prefill_gain=outcome.gains.get(Objective.PREFILL),
        could_have_missed=outcome.could_have_missed,
        held_back=summarise([held_back], held_back.label) if held_back else None,
        round=fresh[0].round,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        server_version=job.engine.build.server.version,
        reference_trial=reference.id if reference else None,
        explanation=explain(ranking, fresh[0], beaten, gain if is_confirmed else None),
    )
