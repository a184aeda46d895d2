"""The charts of each kind of result, as plain values. The template draws them as SVG."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from tuner.records import Bench, BenchRow, Final, Ladder, Objective, Rung, Spread, Status, Verdict
from tuner.report.bench import name_of
from tuner.report.ladder import by_model
from tuner.report.phrases import score_text
from tuner.report.subjects import Row, Tuning
from tuner.units import format_count, plural

WIDTH, HEIGHT = 420, 270
LEFT, RIGHT, TOP, BOTTOM = 50, 404, 22, 228
_TICKS = 5
_MAX_LABELS = 7
_DECODE = "decode, tok/s"
_COLOURS = 6
_LETTER_WIDTH, _LETTER_HEIGHT = 7, 12
_LABEL_OFFSETS = (-9, 18)
"""Above the point, or else below it."""

Place = tuple[float | None, float | None]


@dataclass(frozen=True)
class Mark:
    """One point of a chart, with its tooltip and the half-length of its error bar."""

    x: float
    y: float
    tip: str
    error: float = 0
    label: str = ""


@dataclass(frozen=True)
class Series:
    """The points that share a legend entry. `style` holds their CSS classes."""

    name: str
    points: Sequence[Mark]
    style: str
    joined: bool = False


@dataclass(frozen=True)
class Axis:
    """The range and the labelled ticks of one axis."""

    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 to 1."""
        low, high, at = (
            math.log(v) if self.logarithmic else v for v in (self.low, self.high, value)
        )
        return (at - low) / (high - low)


@dataclass(frozen=True)
class Chart:
    """One chart. The methods `x` and `y` convert values to SVG coordinates."""

    title: str
    x_axis: Axis
    y_axis: Axis
    series: Sequence[Series]
    band: tuple[float, float] | None = None
    """A range of y within which differences are noise."""

    def x(self, value: float) -> float:
        return round(LEFT + self.x_axis.share(value) * (RIGHT - LEFT), 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - max(0, self.y_axis.share(value)) * (BOTTOM - TOP), 1)

    def labels(self) -> list[tuple[float, float, str]]:
        """Return the place and text of each point's label, leaving out those with no free place.

        The series that are drawn last matter most, so they choose first.
        """
        placed: list[tuple[float, float, str]] = []
        for point in (p for series in reversed(self.series) for p in series.points if p.label):
            half = _LETTER_WIDTH * len(point.label) / 2
            x = min(self.x(point.x), WIDTH - half)
            for y in (self.y(point.y) + offset for offset in _LABEL_OFFSETS):
                if all(
                    abs(y - other_y) >= _LETTER_HEIGHT
                    or abs(x - other_x) > half + _LETTER_WIDTH * len(text) / 2
                    for other_x, other_y, text in placed
                ):
                    placed.append((x, y, point.label))
                    break
        return placed


def chart(
    title: str,
    x_axis: Axis | str,
    y_title: str,
    series: Sequence[Series],
    band: tuple[float, float] | None = None,
) -> Chart | None:
    """Return a chart, or None if there are no points.

    The y axis starts at zero, so that a tie looks like one.
    """
    series = [each for each in series if each.points]
    if not (points := [point for each in series for point in each.points]):
        return None
    if isinstance(x_axis, str):
        x_axis = _linear_axis(x_axis, min(p.x for p in points), max(p.x for p in points))
    y_axis = _linear_axis(y_title, 0, max([*(p.y + p.error for p in points), *(band or ())]))
    return Chart(title, x_axis, y_axis, series, band)


def _log_axis(title: str, values: Sequence[int]) -> Axis:
    """Return a logarithmic axis for sizes, which people step through by multiples."""
    known = sorted(set(values)) or [1]
    ticks = [(value, format_count(value)) for value in _thinned(known)]
    return Axis(title, known[0] / 1.2, known[-1] * 1.2, ticks, logarithmic=True)


def _sequence_axis(title: str, labels: Sequence[str]) -> Axis:
    """Return an axis with the labels evenly spaced, at 0, 1, 2 and so on."""
    ticks = [(index, labels[index]) for index in _thinned(range(len(labels)), 4)]
    return Axis(title, -0.5, len(labels) - 0.5, ticks)


def _thinned(values: Sequence[int], limit: int = _MAX_LABELS) -> Sequence[int]:
    """Return at most `limit` of the values, at even steps."""
    return values[:: math.ceil(len(values) / limit)]


def _linear_axis(title: str, low: float, high: float) -> Axis:
    """Return a linear axis that covers the range, with ticks at round numbers."""
    margin = 0.04 * (high - low) or 0.05 * high or 1
    low, high = max(0, low - margin), high + margin
    power = 10 ** math.floor(math.log10((high - low) / _TICKS))
    step = next(m * power for m in (1, 2, 5, 10) if (high - low) / (m * power) <= _TICKS)
    first, last = math.floor(low / step), math.ceil(high / step)
    ticks = [(n * step, f"{n * step:,g}") for n in range(first, last + 1)]
    return Axis(title, first * step, last * step, ticks)


def trial_charts(
    tuning: Tuning, front: Sequence[Row], band: tuple[float, float] | None
) -> list[Chart]:
    """Return charts of each trial's score against its memory, and of decode against prefill."""
    objective = tuning.objective
    groups: list[tuple[str, str, list[Row | None]]] = [
        ("pruned or failed", "lost", [row for row in tuning.rows if row.status != Status.OK]),
        ("trial, by its number", "trial", [r for r in tuning.rows if r.status == Status.OK]),
        ("baseline", "baseline", [tuning.baseline] if tuning.verdict is Verdict.IMPROVED else []),
        ("FINAL", "final", [tuning.final]),
    ]
    scale, speed = _speed_axis(objective)

    def marks(rows: Iterable[Row | None], place: Callable[[Row], Place], name: str) -> list[Mark]:
        return [
            Mark(x, y, _tip(row, objective), label=str(row.number or name))
            for row in filter(None, rows)
            for x, y in [place(row)]
            if x and y
        ]

    def series(place: Callable[[Row], Place]) -> list[Series]:
        return [Series(name, marks(rows, place, name), style) for name, style, rows in groups]

    def by_memory(row: Row) -> Place:
        return row.memory_mib, row.score and scale * row.score

    memory = "VRAM" if any(row.vram for row in tuning.rows) else "RAM"
    line = [replace(mark, label="") for mark in marks(front, by_memory, "")]
    trade = Series("fastest for its memory", line if len(line) > 1 else [], "c2", joined=True)
    ties = (scale * band[0], scale * band[1]) if band else None
    both = series(lambda row: (row.prefill, row.decode))
    charts = [
        chart(
            f"Speed against {memory}",
            f"peak {memory}, MiB",
            speed,
            [trade, *series(by_memory)],
            ties,
        ),
        chart("Decode against prefill", "prefill, tok/s", _DECODE, both),
    ]
    return [each for each in charts if each]


def _speed_axis(objective: Objective) -> tuple[float, str]:
    """Return what to multiply a score by to plot it, and the axis's title."""
    return (60, "turns a minute") if objective is Objective.TURN else (1, f"{objective}, tok/s")


def _tip(row: Row, objective: Objective) -> str:
    return f"{row.label}: {score_text(objective, row.score)}" if row.score else row.label


def history_chart(finals: Sequence[Final], tie: float) -> Chart | None:
    """Return a chart of FINAL's speed in each round, or None before the second round."""
    if len(finals) < 2:
        return None
    points, objective = [], finals[-1].objective
    scale, speed = _speed_axis(objective)
    for index, final in enumerate(finals):
        score = final.score(objective)
        tip = f"{final.server_version or 'first tune'}: {score_text(objective, score)}"
        points.append(Mark(index, scale * score, tip, scale * score * tie / 2))
    axis = _sequence_axis("round", [str(final.round) for final in finals])
    return chart("Speed across builds", axis, speed, [Series("FINAL", points, "c0", joined=True)])


def ladder_charts(ladder: Ladder) -> list[Chart]:
    def curves(figure: Callable[[Rung], float | None]) -> list[Series]:
        def points(rows: Iterable[Rung]) -> list[Mark]:
            return [
                Mark(row.ctx, y, f"{format_count(row.ctx)}, {row.placement}: {y:,g}")
                for row in rows
                if row.status is Status.OK and (y := figure(row))
            ]

        return _curves({model: points(rows) for model, rows in by_model(ladder).items()})

    axis = _log_axis("context, tokens", [row.ctx for row in ladder.rows])
    charts = [
        chart("Decode by context", axis, _DECODE, curves(lambda row: row.decode_tps)),
        chart("Prefill by context", axis, "prefill, tok/s", curves(lambda row: row.prefill_tps)),
        chart("Time to first token", axis, "seconds", curves(lambda row: row.ttft_s)),
        chart("VRAM by context", axis, "peak MiB", curves(lambda row: row.vram_mib)),
    ]
    return [each for each in charts if each]


def bench_charts(bench: Bench) -> list[Chart]:
    def curves(
        size: str, name: Callable[[BenchRow], str], figure: Callable[[BenchRow], Spread | None]
    ) -> list[Series]:
        grouped: dict[str, list[Mark]] = {}
        for row in bench.rows:
            if spread := figure(row):
                tip = f"{name_of(row)}: {spread.mean:,.1f}"
                point = Mark(getattr(row, size), spread.mean, tip, spread.deviation or 0)
                grouped.setdefault(name(row) + after_prefix(row), []).append(point)
        return _curves(grouped)

    def after_prefix(row: BenchRow) -> str:
        return f", {format_count(row.prefix_tokens)} cached" if row.prefix_tokens else ""

    def by_streams(row: BenchRow) -> str:
        return f"{row.gen_tokens} out, {plural(row.parallel, 'stream')}"

    def by_sizes(row: BenchRow) -> str:
        return f"{row.prompt_tokens} in, {row.gen_tokens} out"

    lengths = _log_axis("prompt, tokens", [row.prompt_tokens for row in bench.rows])
    streams = _log_axis("streams", [row.parallel for row in bench.rows])
    decode = curves("prompt_tokens", by_streams, lambda row: row.decode_tps)
    prefill = curves("prompt_tokens", by_streams, lambda row: row.prefill_total_tps)
    charts = [
        chart("Decode by prompt length, per stream", lengths, _DECODE, decode),
        chart("Prefill by prompt length, in total", lengths, "prefill, tok/s", prefill),
    ]
    if len(streams.ticks) > 1:
        totals = curves("parallel", by_sizes, lambda row: row.decode_total_tps)
        charts.append(chart("Decode by concurrency, in total", streams, _DECODE, totals))
    return [each for each in charts if each]


def _curves(named: dict[str, list[Mark]]) -> list[Series]:
    """Return a joined series for each name. Once the colours are used up, they repeat, dashed."""
    styles = [f"c{colour}{dash}" for dash in ("", " dashed") for colour in range(_COLOURS)]
    return [
        Series(name, points, style, joined=True)
        for (name, points), style in zip(named.items(), cycle(styles))
    ]
