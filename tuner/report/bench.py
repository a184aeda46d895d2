"""The tables and notes that present a benchmark."""

from collections.abc import Iterable
from typing import NamedTuple

from tuner.records import Bench, BenchRow, Spread
from tuner.report.phrases import turn_times, wrap
from tuner.report.tables import figures_text, flattened
from tuner.units import format_count, plural

_SIZES = ("in", "out", "streams")
_SPEEDS = ("prefill", "decode", "peak")
_TOTALS = ("prefill, total", "decode, total")
_TIMES = ("first response ms", "est. prompt ms", "first token ms")
_NOTABLE_CACHED_SHARE = 0.2
_SHORTEST_DECODE_S = 0.1


class BenchTest(NamedTuple):
    """The sizes of one test."""

    prompt_tokens: int
    gen_tokens: int
    parallel: int
    prefix_tokens: int


def name_of(test: BenchTest | BenchRow) -> str:
    return f"{_input(test)} in, {test.gen_tokens} out, {plural(test.parallel, 'stream')}"


def _input(test: BenchTest | BenchRow) -> str:
    prefix = f"{format_count(test.prefix_tokens)}+" if test.prefix_tokens else ""
    return f"{prefix}{test.prompt_tokens}"


def progress_line(row: BenchRow) -> str:
    return f"prefill {_spread(row.prefill_tps, 0)}, decode {_spread(row.decode_tps)} tok/s"


def cells(row: BenchRow) -> dict[str, str]:
    """Return the text of a row's table cells, by column heading."""
    speeds = [_spread(row.prefill_tps, 0), _spread(row.decode_tps), _spread(row.peak_tps)]
    totals = [_spread(row.prefill_total_tps, 0), _spread(row.decode_total_tps)]
    times = [_spread(each, scale=1000) for each in (row.ttfr_s, row.est_prompt_s, row.ttft_s)]
    sizes = map(str, (_input(row), row.gen_tokens, row.parallel))
    return dict(
        zip((*_SIZES, *_SPEEDS, *_TOTALS, *_TIMES), (*sizes, *speeds, *totals, *times), strict=True)
    )


def flat_row(row: BenchRow) -> dict[str, object]:
    """Return a row's fields, with each spread as its mean and an `_sd` field beside it."""
    flat: dict[str, object] = {}
    for name, value in row:
        flat[name] = value.mean if isinstance(value, Spread) else value
        if name.endswith(("_tps", "_s")):
            flat[f"{name}_sd"] = value.deviation if value else None
    return flattened(flat | row.model_dump(include={"warm_turns"}))


def bench_title(bench: Bench) -> str:
    runs = f" over {plural(bench.rows[0].runs, 'run')}" if bench.rows else ""
    return f"{bench.model} at {bench.url}: mean ± deviation{runs}, speeds in tok/s."


def bench_notes(bench: Bench) -> list[str]:
    """Return a note on each thing that could make a test's figures misleading."""
    notes = []
    for row in bench.rows:
        test = name_of(row)
        if row.early_stops:
            stops = f"{plural(row.early_stops, 'answer')} stopped early"
            notes.append(f"{test}: {stops}; the mean is {row.output_tokens:g} tokens.")
        if row.warm_turns:
            notes.append(f"{test}: {turn_times(row.warm_turns)}.")
        if row.cached_tokens < row.prefix_tokens / 2:
            notes.append(
                f"{test}: the prefix was NOT seen to be cached, as the server counts only "
                f"{row.cached_tokens:g} cached tokens. Check its prompt cache, and that it reports "
                "them."
            )
        if not row.prefix_tokens and row.cached_tokens > _NOTABLE_CACHED_SHARE * row.input_tokens:
            notes.append(
                f"{test}: {row.cached_tokens:g} tokens came from a cache, and are not counted."
            )
        if abs(row.input_tokens / (row.prefix_tokens + row.prompt_tokens) - 1) > 0.1:
            notes.append(
                f"{test}: with its chat template, the prompt was {row.input_tokens:g} tokens."
            )
        if row.decode_tps and row.output_tokens / row.decode_tps.mean < _SHORTEST_DECODE_S:
            notes.append(f"{test}: decoding was too brief to time well. Raise --gen-tokens.")
        if row.buffered:
            notes.append(
                f"{test}: {plural(row.buffered, 'answer')} began with many tokens at once, so the "
                "first token was late. Turn off any proxy's buffering, or measure behind it."
            )
        if not row.decode_tps:
            notes.append(f"{test}: each answer came in one piece, so decoding could not be timed.")
    return notes


def bench_text(bench: Bench) -> list[str]:
    """Return a benchmark as paragraphs, split into tables that fit in 80 columns."""
    if not bench.rows:
        return []
    concurrent = [row for row in bench.rows if row.parallel > 1]
    paragraphs = [
        wrap(bench_title(bench)),
        f"Per stream, and the peak of all:\n{_table(bench.rows, _SPEEDS)}",
    ]
    if concurrent:
        paragraphs.append(_table(concurrent, _TOTALS))
    paragraphs.append(_table(bench.rows, _TIMES))
    notes = "\n".join(wrap(note) for note in bench_notes(bench))
    return [*paragraphs, notes] if notes else paragraphs


def _table(rows: list[BenchRow], columns: Iterable[str]) -> str:
    names = [*_SIZES, *columns]
    return figures_text([{name: each[name] for name in names} for each in map(cells, rows)])


def _spread(spread: Spread | None, digits: int = 1, scale: float = 1) -> str:
    if spread is None:
        return "-"
    figures = (spread.mean, spread.deviation)
    return " ± ".join(f"{scale * each:.{digits}f}" for each in figures if each is not None)
