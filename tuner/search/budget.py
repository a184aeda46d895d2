"""Dividing the trials and the time between search, validation and confirmation."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from tuner.records import Candidate, Phase, Status, Trial, TrialSpec
from tuner.search.job import TuningJob
from tuner.search.ranking import Ranking
from tuner.search.reference import needs_floor
from tuner.workloads.quality import POSITIONS
from tuner.workloads.workload import checked_tokens

FEWEST_PAIRS, _USUAL_PAIRS = 2, 4
_MOST_IN_RESERVE, _MOST_FOR_FILLS = 0.6, 0.4
"""Shares of --time. Beyond them, too little would be left to find anything worth proving."""
_SHORTEST_PROBE = 512
DEPTH_EXPONENT = 0.25
"""Prefill slows with depth: a prompt 32 times as long takes about 2.4 times as long per token."""


def search_trials(trials: Sequence[TrialSpec]) -> int:
    """Return how many of the trials count towards --trials."""
    return sum(trial.phase is Phase.SEARCH for trial in trials)


def trial_s(like: Trial | None) -> float:
    """Return how long a timing should take. `like` may have spent longer, on a check."""
    if not like or (like.probe is None and like.checked_tokens is None):
        return like.duration_s if like else 0
    return (like.boot_s or 0) + sum(sample.wall_s for sample in like.samples)


def probe_tokens(job: TuningJob, like: Candidate) -> int:
    """Return the length of the output check's text.

    It is more than two whole batches, since some faults need a batch boundary to show.
    """
    ctx, ubatch = job.spec.ctx, job.engine.traits(like.params).batch_tokens
    return min(max(_SHORTEST_PROBE, 2 * ubatch + 4) + POSITIONS, ctx - checked_tokens(ctx) - 1)


def check_s(job: TuningJob, like: Trial) -> float:
    """Return how long the reference, the noise floor and one output check should take."""
    probe_s = probe_tokens(job, like) / like.prefill_tps + 2 * POSITIONS / like.decode_tps
    count = 3 if needs_floor(job, []) else 2
    answering_s = checked_tokens(job.spec.ctx) / like.decode_tps
    return count * ((like.boot_s or 0) + probe_s) + 2 * answering_s


def wants_fill(job: TuningJob) -> bool:
    """Return True if validation should include a run at full context."""
    return job.settings.validate_ctx and job.on_gpu


def fill_s(job: TuningJob, like: Trial) -> float:
    """Return how long filling the context should take, at the speed of `like`."""
    ctx, total = job.spec.ctx, job.settings.total_ctx(job.spec.ctx)
    slowdown: float = (ctx / job.spec.depth) ** DEPTH_EXPONENT
    decoded = checked_tokens(ctx) * total / ctx
    return (total / like.prefill_tps + decoded / like.decode_tps) * slowdown


def can_afford_fill(job: TuningJob, like: Trial, budget_s: float) -> bool:
    return wants_fill(job) and fill_s(job, like) <= _MOST_FOR_FILLS * budget_s


def confirm_s(ranking: Ranking, pairs: int = FEWEST_PAIRS) -> float:
    """Return how long confirmation should take with this many pairs."""
    pair_s = trial_s(ranking.leader) + trial_s(ranking.baseline)
    return pairs * pair_s if ranking.baseline else pair_s


def reserve_s(ranking: Ranking, budget_s: float) -> float:
    """Return the time to keep for validation and confirmation: more if the budget is ample."""
    job, like = ranking.job, ranking.leader
    if not like:
        return 0
    filling_s = fill_s(job, like) if can_afford_fill(job, like, budget_s) else 0
    validation_s = check_s(job, like) + filling_s
    # The second validation is for the baseline, in case it is kept after all.
    ample_s = confirm_s(ranking, _USUAL_PAIRS) + 2 * validation_s
    return max(confirm_s(ranking) + validation_s, min(ample_s, _MOST_IN_RESERVE * budget_s))


def elapsed_s(trials: Sequence[Trial]) -> float:
    """Return about how long the trials took, given that workers run side by side."""
    by_worker: dict[str | None, float] = defaultdict(float)
    for trial in trials:
        by_worker[trial.worker] += trial.duration_s
    return by_worker.pop(None, 0) + max(by_worker.values(), default=0)


def remaining_s(
    job: TuningJob, trials: Sequence[Trial], phase: Phase, workers: int
) -> float | None:
    """Return how long the job has left if it uses every trial, or None until one has worked."""
    timed = [trial for trial in trials if trial.status is Status.OK and trial.samples]
    if not timed:
        return None
    count = max(1, 2 * _USUAL_PAIRS - sum(trial.phase is Phase.CONFIRM for trial in trials))
    if phase in (Phase.SEARCH, Phase.RECHECK):
        count += job.settings.trials - search_trials(trials)
    count = min(count, max(count // workers, 2 * FEWEST_PAIRS))
    seconds = count * fmean(map(trial_s, timed))
    if phase is Phase.CONFIRM:
        return seconds
    return seconds + check_s(job, timed[0]) + (fill_s(job, timed[0]) if wants_fill(job) else 0)
