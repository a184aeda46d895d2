"""Speeds from replies that were timed by the wall clock."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import fmean, stdev

from tuner.records import BenchRow, Spread
from tuner.workloads.openai import Reply
from tuner.workloads.requests import joint_decode_tps

_PEAK_WINDOW_S = 1
_ONE_TOKEN_A_CHUNK = 0.8
"""The share of chunks to tokens above which it is so. A few tokens always print nothing."""


def bench_row(prompt_tokens: int, runs: Sequence[Sequence[Reply]], latency_s: float) -> BenchRow:
    """Each run is replies that were asked for at once."""
    replies = [reply for run in runs for reply in run]
    decoded = [decoding for run in runs if (decoding := list(filter(_was_streamed, run)))]
    return BenchRow(
        prompt_tokens=prompt_tokens,
        gen_tokens=replies[0].ask.tokens,
        parallel=len(runs[0]),
        runs=len(runs),
        input_tokens=round(fmean(reply.prompt_tokens for reply in replies), 1),
        output_tokens=round(fmean(reply.tokens for reply in replies), 1),
        cached_tokens=round(fmean(reply.cached_tokens for reply in replies), 1),
        early_stops=sum(reply.tokens < reply.ask.tokens for reply in replies),
        prefill_tps=_spread(_prefill_tps([reply], latency_s) for reply in replies),
        prefill_total_tps=_spread(_prefill_tps(run, latency_s) for run in runs),
        decode_tps=_spread(_decode_tps([reply]) for run in decoded for reply in run),
        decode_total_tps=_spread(map(_decode_tps, decoded)),
        peak_tps=_spread(map(_peak_tps, decoded)),
        ttfr_s=_spread((reply.responded_at or 0) - reply.sent_at for reply in replies),
        est_prompt_s=_spread(_prompt_s([reply], latency_s) for reply in replies),
        ttft_s=_spread(_prompt_s([reply], 0) for reply in replies),
    )


def _prompt_s(together: Sequence[Reply], latency_s: float) -> float:
    """To the first token, not the first response: some servers send a role before they read."""
    waited_s = max(r.first_token_at or 0 for r in together) - min(r.sent_at for r in together)
    return max(0, waited_s - latency_s)


def _prefill_tps(together: Sequence[Reply], latency_s: float) -> float | None:
    read = sum(reply.prompt_tokens - reply.cached_tokens for reply in together)
    seconds = _prompt_s(together, latency_s)
    return read / seconds if read > 0 and seconds else None


def _decode_tps(together: Sequence[Reply]) -> float:
    return joint_decode_tps([(reply, reply.tokens - _arrivals(reply)[0][1]) for reply in together])


def _peak_tps(together: Sequence[Reply]) -> float:
    """The most tokens in any one second, or the mean if the answers took no longer."""
    decoded = [arrival for reply in together for arrival in _arrivals(reply)[1:]]
    arrivals = sorted([*decoded, *((reply.chunks[0][0], 0) for reply in together)])
    times, totals = [at for at, _ in arrivals], list(accumulate(tokens for _, tokens in arrivals))

    def until(moment: float) -> float:
        return totals[bisect_right(times, moment) - 1]

    most = max(until(start + _PEAK_WINDOW_S) - until(start) for start in times)
    return max(_decode_tps(together), most / _PEAK_WINDOW_S)


def _arrivals(reply: Reply) -> list[tuple[float, float]]:
    """The server's count of tokens, shared out among the chunks."""
    (first_at, first_length), *rest = reply.chunks
    if len(reply.chunks) >= _ONE_TOKEN_A_CHUNK * reply.tokens:
        return [(first_at, 1), *((at, (reply.tokens - 1) / len(rest)) for at, _ in rest)]
    later_length = sum(length for _, length in rest)
    first = max(1, round(reply.tokens * first_length / (first_length + later_length)))
    return [(first_at, first), *((at, (reply.tokens - first) * n / later_length) for at, n in rest)]


def _was_streamed(reply: Reply) -> bool:
    return len(reply.chunks) > 1 and reply.tokens > 1 and reply.chunks[-1][0] > reply.chunks[0][0]


def _spread(figures: Iterable[float | None]) -> Spread | None:
    if not (known := [figure for figure in figures if figure is not None]):
        return None
    deviation = round(stdev(known), 4) if len(known) > 1 else None
    return Spread(mean=round(fmean(known), 4), deviation=deviation)
