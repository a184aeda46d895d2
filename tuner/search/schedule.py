"""Dividing the time between searching, proving and confirming."""

from collections.abc import Sequence
from statistics import fmean

from tuner.records import Phase, Status, Trial
from tuner.search.lab import Problem

PAIRS = 4
"""Fixed beforehand: stopping once the interval looks good would make it too narrow."""
_PAIRS_RESERVED = 3
_MOST_FOR_PROOFS = 0.5
_DEPTH_EXPONENT = 0.25
"""Prefill slows with depth: a prompt 32 times as long takes about 2.4 times as long per token."""


def wants_proof(problem: Problem) -> bool:
    return problem.settings.validate_ctx and bool(problem.grid.setting.gpus)


def proof_s(problem: Problem, like: Trial) -> float:
    """How long a boot that fills the context should take."""
    job = problem.job
    slowdown: float = (job.ctx / job.prompt_tokens) ** _DEPTH_EXPONENT
    return like.duration_s + problem.settings.total_ctx(job.ctx) / like.prefill_tps * slowdown


def can_afford_proofs(problem: Problem, like: Trial, budget_s: float) -> bool:
    return wants_proof(problem) and proof_s(problem, like) <= _MOST_FOR_PROOFS * budget_s


def reserve_s(problem: Problem, leader: Trial, baseline: Trial | None, budget_s: float) -> float:
    """The time to hold back from the search."""
    pair_s = leader.duration_s + baseline.duration_s if baseline else 0
    reserve = max(leader.duration_s, _PAIRS_RESERVED * pair_s)
    if can_afford_proofs(problem, leader, budget_s):
        # One for the finalist, and one for the baseline in case it is kept after all.
        reserve += min(2 * proof_s(problem, leader), _MOST_FOR_PROOFS * budget_s)
    return reserve


def remaining_s(problem: Problem, trials: Sequence[Trial], phase: Phase) -> float | None:
    """How long the rest will take if the search uses all its boots. None until one has worked."""
    working = [trial for trial in trials if trial.status is Status.OK]
    if not working:
        return None
    done = [trial.phase for trial in trials]
    boots = max(1, 2 * PAIRS - done.count(Phase.CONFIRM))
    if phase is Phase.SEARCH:
        boots += problem.settings.trials - done.count(Phase.SEARCH)
    proof = proof_s(problem, working[0]) if wants_proof(problem) and phase != Phase.CONFIRM else 0
    return (
        boots * fmean(t.duration_s for t in working if t.phase != Phase.VALIDATE or t is working[0])
        + proof
    )
