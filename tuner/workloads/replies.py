"""Speeds from replies that were timed by the wall clock."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from statistics import fmean, stdev

from tuner.records import BenchRow, Spread, TurnTimes
from tuner.workloads.openai import Reply
from tuner.workloads.requests import joint_decode_tps

_PEAK_WINDOW_S = 1
_ONE_TOKEN_PER_CHUNK = 0.8
"""The ratio of chunks to tokens from which a chunk counts as one token. Some print nothing."""
_BURST_GAP_S = 0.0005
"""Chunks closer than this were sent together, unless the whole request was nearly as quick."""
_BURST_GAP_SHARE = 0.1
"""The largest gap within a burst, as a share of the request's mean time per chunk."""
_LONGEST_BURST_S = 0.1
"""How long a busy machine can take to read chunks that were sent together."""
_BUFFERED_TOKENS = 8
"""A first burst of more tokens than this was buffered, and is not just an accepted draft."""


def bench_row(
    prompt_tokens: int, runs: Sequence[Sequence[Reply]], latency_s: float, prefix_tokens: int = 0
) -> BenchRow:
    """Return the figures of one bench test. Each run holds replies that were requested at once."""
    replies = [reply for run in runs for reply in run]
    decoded = [decoding for run in runs if (decoding := list(filter(_was_streamed, run)))]
    prefilled = [run for run in runs if not any(map(_came_at_once, run))]
    singles = [[reply] for reply in replies if not _came_at_once(reply)]
    times_s = [(_prompt_s([r], 0), (r.last_token_at or 0) - r.sent_at) for r in replies]
    return BenchRow(
        prompt_tokens=prompt_tokens,
        gen_tokens=replies[0].ask.tokens,
        parallel=len(runs[0]),
        runs=len(runs),
        input_tokens=round(fmean(reply.prompt_tokens for reply in replies), 1),
        output_tokens=round(fmean(reply.tokens for reply in replies), 1),
        cached_tokens=round(fmean(reply.cached_tokens for reply in replies), 1),
        early_stops=sum(reply.tokens < reply.ask.tokens for reply in replies),
        prefill_tps=_spread(_prefill_tps(one, latency_s) for one in singles),
        prefill_total_tps=_spread(_prefill_tps(run, latency_s) for run in prefilled),
        decode_tps=_spread(_decode_tps([reply]) for run in decoded for reply in run),
        decode_total_tps=_spread(map(_decode_tps, decoded)),
        peak_tps=_spread(map(_peak_tps, decoded)),
        ttfr_s=_spread((reply.responded_at or 0) - reply.sent_at for reply in replies),
        est_prompt_s=_spread(_prompt_s(one, latency_s) for one in singles),
        ttft_s=_spread(_prompt_s([reply], 0) for reply in replies),
        buffered=sum(_came_at_once(reply) or _began_late(reply) for reply in replies),
        prefix_tokens=prefix_tokens,
        warm_turns=TurnTimes.of(times_s) if prefix_tokens else None,
    )


def _prompt_s(together: Sequence[Reply], latency_s: float) -> float:
    """Return the time until every reply has its first token, less the network's latency.

    The first response is no guide, since some servers send a role before they read the prompt.
    """
    waited_s = max(r.first_token_at or 0 for r in together) - min(r.sent_at for r in together)
    return max(0, waited_s - latency_s)


def _prefill_tps(together: Sequence[Reply], latency_s: float) -> float | None:
    read = sum(reply.prompt_tokens - reply.cached_tokens for reply in together)
    seconds = _prompt_s(together, latency_s)
    return read / seconds if read > 0 and seconds else None


def _decode_tps(together: Sequence[Reply]) -> float:
    return joint_decode_tps([(reply, reply.tokens - _bursts(reply)[0][1]) for reply in together])


def _peak_tps(together: Sequence[Reply]) -> float:
    """Return the most tokens in any one second, or the mean speed if that is higher."""
    decoded = [arrival for reply in together for arrival in _bursts(reply)[1:]]
    arrivals = sorted([*decoded, *((reply.chunks[0][0], 0) for reply in together)])
    times, totals = [at for at, _ in arrivals], list(accumulate(tokens for _, tokens in arrivals))

    def until(moment: float) -> float:
        return totals[bisect_right(times, moment) - 1]

    most = max(until(start + _PEAK_WINDOW_S) - until(start) for start in times)
    return max(_decode_tps(together), most / _PEAK_WINDOW_S)


def _bursts(reply: Reply) -> list[tuple[float, float]]:
    """Return when each burst of chunks came, and how many tokens it held."""
    chunks = _tokens_by_chunk(reply)
    each_s = (chunks[-1][0] - reply.sent_at) / len(chunks)
    gap_s = min(_BURST_GAP_S, _BURST_GAP_SHARE * each_s)
    bursts = chunks[:1]
    for (before, _), (at, tokens) in pairwise(chunks):
        if at - before <= gap_s:
            bursts[-1] = (bursts[-1][0], bursts[-1][1] + tokens)
        else:
            bursts.append((at, tokens))
    return bursts


def _tokens_by_chunk(reply: Reply) -> list[tuple[float, float]]:
    """Return the server's count of tokens, shared out among the chunks."""
    (first_at, first_length), *rest = reply.chunks
    if len(reply.chunks) >= _ONE_TOKEN_PER_CHUNK * reply.tokens:
        return [(first_at, 1), *((at, (reply.tokens - 1) / len(rest)) for at, _ in rest)]
    later_length = sum(length for _, length in rest)
    first = max(1, round(reply.tokens * first_length / (first_length + later_length)))
    return [(first_at, first), *((at, (reply.tokens - first) * n / later_length) for at, n in rest)]


def _was_streamed(reply: Reply) -> bool:
    """Return True if the tokens came as they were generated, or in bursts far enough apart."""
    if len(reply.chunks) < 2 or reply.tokens < 2:
        return False
    bursts = _bursts(reply)
    return len(bursts) > len(reply.chunks) / 2 or bursts[-1][0] - bursts[0][0] > _LONGEST_BURST_S


def _came_at_once(reply: Reply) -> bool:
    """Return True if the whole answer came at once, which hides when the prefill ended."""
    return reply.tokens > _BUFFERED_TOKENS and not _was_streamed(reply)


def _began_late(reply: Reply) -> bool:
    """Return True if the first burst held so many tokens that they must have been buffered."""
    return bool(reply.chunks) and _bursts(reply)[0][1] > _BUFFERED_TOKENS


def _spread(figures: Iterable[float | None]) -> Spread | None:
    """Return the mean and standard deviation of the known figures, or None if there are none."""
    if not (known := [figure for figure in figures if figure is not None]):
        return None
    deviation = round(stdev(known), 4) if len(known) > 1 else None
    return Spread(mean=round(fmean(known), 4), deviation=deviation)
