"""The geometry of a line chart, which a template draws, and numbers as a reader would write them."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_LEFT, _RIGHT, _TOP = 48, 286, 10
_MAX_POINTS, _MAX_DOTS = 160, 12


class Series(NamedTuple):
    """The values of one line."""

    label: str
    colour: int
    x: ArrayLike
    y: ArrayLike


class Line(NamedTuple):
    """A series in the chart's own coordinates."""

    label: str
    colour: int
    path: str
    dots: list[tuple[float, float]]


class Axis(NamedTuple):
    """Maps values from `low` to `high` onto coordinates from `start` to `end`."""

    low: float
    high: float
    start: int
    end: int
    ticks: list[tuple[float, str]]

    def place(self, values: ArrayLike) -> NDArray[np.float64]:
        share = (np.asarray(values, np.float64) - self.low) / (self.high - self.low)
        return np.round(self.start + share * (self.end - self.start), 1)


class Chart(NamedTuple):
    """All that the `plot` macro draws."""

    x: Axis
    y: Axis
    lines: list[Line]


def over_rounds(series: Sequence[Series], first: int, last: int, as_percent: bool) -> Chart:
    low, high = min(float(np.min(s.y)) for s in series), max(float(np.max(s.y)) for s in series)
    if high - low <= 1e-4 * max(abs(low), abs(high), 1e-200):
        margin = abs(high) / 10 or 1
        low, high = (0, 1) if as_percent and 0 <= low <= high <= 1 else (low and low - margin, high + margin)
    step = tick_step(high - low)
    low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
    x = axis(first, max(last, first + 1), max(tick_step(last - first or 1), 1), _LEFT, _RIGHT)
    y = axis(low, high, step, 150, _TOP, as_percent)
    return Chart(x, y, [_line(s, x, y) for s in map(_thinned, series)])


def unit_square(series: Sequence[Series]) -> Chart:
    x, y = axis(0, 1, 0.25, _LEFT, _RIGHT, True), axis(0, 1, 0.25, _TOP + _RIGHT - _LEFT, _TOP, True)
    return Chart(x, y, [_line(s, x, y) for s in series])


def tick_step(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / 4))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= span)


def axis(low: float, high: float, step: float, start: int, end: int, as_percent: bool = False) -> Axis:
    values = np.arange(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1) * step
    labels = [f"{value * 100:g}%" if as_percent else f"{value:g}" for value in values]
    made = Axis(low, high, start, end, [])
    return made._replace(ticks=list(zip(made.place(values).tolist(), labels, strict=True)))


def _thinned(series: Series) -> Series:
    """Keeps both ends and each stretch's highest and lowest point, so that no spike is lost."""
    x, y = np.asarray(series.x), np.asarray(series.y)
    if len(y) <= _MAX_POINTS:
        return series
    width = math.ceil(2 * len(y) / _MAX_POINTS)
    stretches = np.pad(y, (0, -len(y) % width), mode="edge").reshape(-1, width)
    starts = np.arange(0, len(y), width)
    kept = np.unique([0, len(y) - 1, *starts + stretches.argmin(1), *starts + stretches.argmax(1)])
    return series._replace(x=x[kept], y=y[kept])


def _line(series: Series, x: Axis, y: Axis) -> Line:
    points = list(zip(x.place(series.x).tolist(), y.place(series.y).tolist(), strict=True))
    path = " ".join(f"{across:g},{down:g}" for across, down in points)
    return Line(series.label, series.colour, path, points if len(points) <= _MAX_DOTS else [])


def number(value: object) -> str:
    if not isinstance(value, int | float) or not abs(value) < 1e300:
        return "\N{EN DASH}"
    if (isinstance(value, int) or abs(value) >= 1000) and abs(value) < 1e12:
        return f"{value:,.0f}"
    return (
        f"{value:.3f}" if 0.01 <= abs(value) < 10 else f"{value:.4g}" if abs(value) >= 10 else f"{value:.2g}"
    )


def percent(share: object) -> str:
    return f"{share:.1%}" if isinstance(share, int | float) and 0 <= share <= 1 else number(share)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size * (1 if unit == "s" else 2):
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


FILTERS = {f.__name__: f for f in (number, percent, duration, counted, setting)}
