"""The output check, which compares a server's answers with the reference's. It times nothing."""

import base64
import math
import struct
import zlib
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from tuner.records import Distribution, Fluency, Probe, Stage, Status
from tuner.workloads.endpoint import CompletionRequest, Generation, TrialAborted
from tuner.workloads.requests import Requests

POSITIONS = 64
"""How many next-token distributions are compared."""
CHECKED_TOKENS = 256
"""How many tokens are checked for garbage. Damage to a cache can take over a hundred to show."""
_TOP_TOKENS = 32
_WINDOW_TOKENS, _MIN_WINDOW_TOKENS = 64, 16
_MIN_FLUENCY = Fluency(distinct_tokens=5, familiar_share=0.1)
"""The fluency below which an answer is garbage, unless the model's reference is low too."""
_SEEDS = (1, 2, 3)
_PIXELS_PER_TOKEN = 28
"""The side of a token's patch, in projectors that keep an image's size. Others rescale it."""
_SIDE_ON_CPU, _SIDE_ON_GPU = 448, 2048
"""The test image's largest side. A large image can exhaust a GPU, but on a CPU is only slow."""


def probe(
    requests: Requests,
    text: Sequence[int],
    positions: int = POSITIONS,
    top_tokens: int = _TOP_TOKENS,
) -> Probe:
    """Return the next-token distribution at each of the text's last positions.

    The text is fixed, because generated texts diverge at the first near-tie.
    """
    first = max(1, len(text) - positions + 1)
    asks = [
        CompletionRequest(text[:end], 1, reuse_cache=end > first, top_tokens=top_tokens)
        for end in range(first, len(text) + 1)
    ]
    distributions = [requests.generate(ask, Stage.CHECK).top_logprobs for ask in asks]
    return Probe(tokens=len(text), distributions=distributions, text=list(text))


def divergence(reference: Probe, candidate: Probe) -> float | None:
    """Return the candidate's mean KL divergence from the reference, if both have figures."""
    pairs = zip(reference.distributions, candidate.distributions, strict=True)
    known = [_kl(expected, actual) for expected, actual in pairs if expected and actual]
    return round(fmean(known), 5) if known else None


def same_top(reference: Probe, candidate: Probe) -> float | None:
    """Return the share of positions at which both find the same token the likeliest."""
    pairs = zip(reference.distributions, candidate.distributions, strict=True)
    same = [max(a, key=a.__getitem__) == max(b, key=b.__getitem__) for a, b in pairs if a and b]
    return round(fmean(same), 4) if same else None


def check_generation(
    requests: Requests, ask: CompletionRequest, stage: Stage, reference: Fluency | None
) -> Generation:
    """Return an answer that is not garbage, or end the trial if every seed gives garbage.

    Several seeds are tried because one odd passage can be chance.
    """
    for seed in _SEEDS:
        generation = requests.generate(ask.again(seed) if seed != ask.seed else ask, stage)
        if not (fault := garbage(ask.prompt, generation.token_ids, reference)):
            return generation
    after = "an image" if ask.image_side else f"{len(ask.prompt)} tokens"
    raise TrialAborted(Status.BAD_OUTPUT, f"garbage after {after}: {fault}")


def garbage(
    prompt: Sequence[int], generated: Sequence[int], reference: Fluency | None = None
) -> str | None:
    """Return what makes an answer garbage, or None if nothing does.

    A broken model sticks on a few tokens, or draws from the whole vocabulary. Some sound models
    do either, so an answer must also be less than half as good as the reference's.
    """
    if not (fluency := fluency_of(prompt, generated)):
        return None
    distinct, familiar = float(_MIN_FLUENCY.distinct_tokens), _MIN_FLUENCY.familiar_share
    if reference:
        distinct = min(distinct, reference.distinct_tokens / 2)
        familiar = min(familiar, reference.familiar_share / 2)
    if fluency.distinct_tokens < distinct:
        return "it repeats itself"
    if prompt and fluency.familiar_share < familiar:
        return "it has nothing in common with the prompt"
    return None


def is_poor(fluency: Fluency) -> bool:
    """Return True if an answer with this fluency would count as garbage without a reference."""
    stuck = fluency.distinct_tokens < _MIN_FLUENCY.distinct_tokens
    return stuck or fluency.familiar_share < _MIN_FLUENCY.familiar_share


def fluency_of(prompt: Sequence[int], generated: Sequence[int]) -> Fluency | None:
    """Return an answer's fluency in its worst windows, or None if it is too short to judge."""
    if (length := min(_WINDOW_TOKENS, len(generated))) < _MIN_WINDOW_TOKENS:
        return None
    starts = range(0, len(generated) - length + 1, length // 2)
    windows, known = [generated[start : start + length] for start in starts], set(prompt)
    return Fluency(
        distinct_tokens=min(len(set(window)) for window in windows),
        familiar_share=min(fmean(token in known for token in each) for each in windows),
    )


def loops(generated: Sequence[int]) -> bool:
    """Return True if over a third of the text's 8-token phrases repeat earlier ones."""
    phrases = list(zip(*(generated[shift:] for shift in range(8)), strict=False))
    return len(set(phrases)) < 2 / 3 * len(phrases)


def _kl(reference: Distribution, candidate: Distribution) -> float:
    """Return the KL divergence over the reference's top tokens, with all others as one token.

    A token outside the candidate's top is at most as likely as the last one inside.
    """
    least = min(candidate.values())
    pairs = [(math.exp(p), math.exp(candidate.get(token, least))) for token, p in reference.items()]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    return max(0, sum(p * math.log(p / max(q, 1e-6)) for p, q in pairs if p > 1e-6))


def image_side(ctx: int, *, on_gpu: bool) -> int:
    """Return the side in pixels of a large image that takes at most a quarter of the context."""
    return min(_SIDE_ON_GPU if on_gpu else _SIDE_ON_CPU, _PIXELS_PER_TOKEN * math.isqrt(ctx // 4))


def image_url(side: int) -> str:
    """Return a square PNG of a red disc on blue, as a data URL."""
    y, x = np.ogrid[:side, :side]
    in_disc = np.hypot(x - side / 2, y - side / 2) < side / 3
    pixels = np.array([(30, 60, 200), (220, 30, 30)], np.uint8)[in_disc.astype(np.uint8)]
    chunks = {
        b"IHDR": struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)),
        b"IEND": b"",
    }
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
