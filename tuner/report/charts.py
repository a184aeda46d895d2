"""Charts as plain values: where each mark goes. The template draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.units import format_count

WIDTH, HEIGHT = 420, 270
LEFT, RIGHT, TOP, BOTTOM = 50, 404, 22, 228
_TICKS = 5
_MOST_LABELS = 7


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    tip: str
    error: float = 0


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    style: str
    joined: bool = False


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        low, high, at = (
            math.log(v) if self.logarithmic else v for v in (self.low, self.high, value)
        )
        return (at - low) / (high - low)


@dataclass(frozen=True)
class Chart:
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


def chart(
    title: str,
    x_axis: Axis | str,
    y_title: str,
    series: Sequence[Series],
    band: tuple[float, float] | None = None,
) -> Chart | None:
    """None if there is nothing to draw. Speed starts at zero, so that a tie looks like one."""
    series = [each for each in series if each.points]
    if not (points := [point for each in series for point in each.points]):
        return None
    if isinstance(x_axis, str):
        x_axis = _linear(x_axis, min(p.x for p in points), max(p.x for p in points))
    y_axis = _linear(y_title, 0, max([*(p.y + p.error for p in points), *(band or ())]))
    return Chart(title, x_axis, y_axis, series, band)


def doubling_axis(title: str, values: Sequence[int]) -> Axis:
    """For sizes, which people step through by multiples."""
    known = sorted(set(values)) or [1]
    ticks = [(value, format_count(value)) for value in _thinned(known)]
    return Axis(title, known[0] / 1.2, known[-1] * 1.2, ticks, logarithmic=True)


def sequence_axis(title: str, labels: Sequence[str]) -> Axis:
    ticks = [(index, labels[index]) for index in _thinned(range(len(labels)), 4)]
    return Axis(title, -0.5, len(labels) - 0.5, ticks)


def _thinned(values: Sequence[int], most: int = _MOST_LABELS) -> Sequence[int]:
    return values[:: math.ceil(len(values) / most)]


def _linear(title: str, low: float, high: float) -> Axis:
    margin = 0.04 * (high - low) or 0.05 * high or 1
    low, high = max(0, low - margin), high + margin
    power = 10 ** math.floor(math.log10((high - low) / _TICKS))
    step = next(m * power for m in (1, 2, 5, 10) if (high - low) / (m * power) <= _TICKS)
    first, last = math.floor(low / step), math.ceil(high / step)
    ticks = [(n * step, f"{n * step:,g}") for n in range(first, last + 1)]
    return Axis(title, first * step, last * step, ticks)
