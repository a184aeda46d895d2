"""Whether a server still answers correctly. None of these requests is timed."""

import math
from collections.abc import Sequence
from statistics import fmean

from tuner.records import Distribution, Probe, Stage, Status
from tuner.workloads.endpoint import Ask, Generation, TrialAborted
from tuner.workloads.requests import Requests

POSITIONS = 64
CHECKED_TOKENS = 256
"""Damage to a cache can take over a hundred tokens to show."""
_TOP_TOKENS = 32
_WINDOW = 64
_FEWEST_DISTINCT = 5
_LEAST_FAMILIAR = 0.1
_SEEDS = (1, 2)


def probe(requests: Requests, text: Sequence[int]) -> Probe:
    """The next-token distribution at each of the text's last positions.

    The text is fixed, because generated text parts ways at the first near-tie.
    """
    first = max(1, len(text) - POSITIONS + 1)
    asks = [
        Ask(text[:end], 1, reuse_cache=end > first, top_tokens=_TOP_TOKENS)
        for end in range(first, len(text) + 1)
    ]
    distributions = [requests.generate(ask, Stage.CHECK).top_logprobs for ask in asks]
    return Probe(tokens=len(text), distributions=distributions)


def divergence(reference: Probe, candidate: Probe) -> float | None:
    """Mean KL divergence of the candidate from the reference. None if either has no figures."""
    pairs = zip(reference.distributions, candidate.distributions, strict=True)
    known = [_kl(ours, theirs) for ours, theirs in pairs if ours and theirs]
    return round(fmean(known), 5) if known else None


def check_generation(requests: Requests, ask: Ask, stage: Stage) -> Generation:
    """Generate, and end the trial if two seeds both give garbage: one odd stretch can be chance."""
    for seed in _SEEDS:
        generation = requests.generate(ask.again(seed) if seed != ask.seed else ask, stage)
        if not (fault := garbage(ask.prompt, generation.token_ids)):
            return generation
    raise TrialAborted(Status.BAD_OUTPUT, f"garbage after {len(ask.prompt)} tokens: {fault}")


def garbage(prompt: Sequence[int], generated: Sequence[int]) -> str | None:
    """A broken model sticks on a few tokens, or draws from the whole vocabulary.

    A working one, continuing prose, reuses its common words all the time.
    """
    familiar = set(prompt)
    for start in range(0, len(generated) - _WINDOW + 1, _WINDOW // 2):
        window = generated[start : start + _WINDOW]
        if len(set(window)) < _FEWEST_DISTINCT:
            return f"from token {start} it repeats itself"
        if sum(token in familiar for token in window) < _LEAST_FAMILIAR * _WINDOW:
            return f"from token {start} it has nothing in common with the prompt"
    return None


def loops(generated: Sequence[int]) -> bool:
    """Whether a third of the text or more repeats what came before in it."""
    phrases = list(zip(*(generated[shift:] for shift in range(8)), strict=False))
    return len(set(phrases)) < 2 / 3 * len(phrases)


def _kl(reference: Distribution, candidate: Distribution) -> float:
    """Over the reference's top tokens, and the rest as one.

    A token outside the candidate's top is at most as likely as the last one inside.
    """
    least = min(candidate.values())
    pairs = [(math.exp(p), math.exp(candidate.get(token, least))) for token, p in reference.items()]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    return max(0, sum(p * math.log(p / max(q, 1e-6)) for p, q in pairs if p > 1e-6))
