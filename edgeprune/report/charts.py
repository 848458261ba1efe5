"""What a chart shows, and where each thing goes on its axes. The templates draw it as SVG."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from edgeprune.harness.statistics import Estimate

TICKS = 6


class Axis:
    """A linear scale with round ends that holds all the values and their intervals."""

    def __init__(self, title: str, values: Iterable[Estimate], include: Sequence[float] = ()) -> None:
        numbers = [*include, *(number for value in values for number in ends(value))]
        low, high = min(numbers), max(numbers)
        if high - low < 1e-9:
            low, high = (low - 1 if low else 0), high + 1
        rough = (high - low) / TICKS
        power = 10 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
        self.title = title
        self.ticks = [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]

    def at(self, value: float) -> float:
        """As a percentage of the axis."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


def ends(estimate: Estimate) -> tuple[float, float]:
    """The interval, which is only the value itself where there is none."""
    low, high = (estimate.value if end is None else end for end in (estimate.low, estimate.high))
    return low, high


class Point(NamedTuple):
    x: Estimate
    y: Estimate
    label: str = ""


class Plot:
    """Named series of points, each joined by a line. Costs go across, from zero."""

    def __init__(self, across: str, up: str, series: dict[str, list[Point]]) -> None:
        points = [point for points in series.values() for point in points]
        self.series = series
        self.x = Axis(across, (point.x for point in points), [0])
        self.y = Axis(up, (point.y for point in points))


class Ranges:
    """Named rows on one axis. `band` shades that far on both sides of zero."""

    def __init__(self, title: str, rows: dict[str, Estimate], band: float = 0) -> None:
        self.rows, self.band = rows, band
        self.x = Axis(title, rows.values(), [-band, band] if band else [])
