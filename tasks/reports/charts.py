"""Where things go in a chart, in percent of its area, so that it fits any width."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from rollyard.tasks.reports.report import Environment, Recipe
from rollyard.tasks.reports.run_results import MOST_POINTS, Points, Result, spread
from rollyard.tasks.reports.sections.curves import CurvePoint, evaluation_curve, training_curve

COLOURS = 8
"""Also the most recipes in a chart."""
_MOST_SEEDS_DRAWN = 10


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    pitch: float

    @classmethod
    def over(cls, values: Iterable[float | None], parts: int = 5) -> Self:
        known = [value for value in values if value is not None and math.isfinite(value)] or [0]
        low, high = min(known), max(known)
        if math.isclose(low, high, abs_tol=1e-300):
            low, high = low - (abs(low) / 10 or 1), high + (abs(low) / 10 or 1)
        rough = high / parts - low / parts
        unit = 10.0 ** math.floor(math.log10(rough))
        return cls(low, high, next(n * unit for n in (1, 2, 2.5, 5, 10) if n * unit >= rough * 0.8))

    def padded(self) -> Self:
        margin = (self.high - self.low) / 25
        return type(self)(self.low - margin, self.high + margin, self.pitch)

    def at(self, value: float) -> float:
        """What lies beyond the axis, as `inf` does, is drawn at its end."""
        return round(100 * min(1, max(0, (value - self.low) / (self.high - self.low))), 2)

    def ticks(self) -> list[tuple[float, str]]:
        first, last = math.ceil(self.low / self.pitch), math.floor(self.high / self.pitch)
        return [(self.at(n * self.pitch), _tick(n * self.pitch)) for n in range(first, last + 1)]


class Line(NamedTuple):
    recipe: Recipe
    band: str
    solid: str
    dashed: str
    """Where some seeds have ended."""
    seeds: list[str]
    dots: list[tuple[float, float, CurvePoint]]
    crosses: list[tuple[float, float, Result]]
    """The ends of unfinished runs."""


class Chart(NamedTuple):
    x: Axis
    y: Axis
    lines: list[Line]
    baseline: float | None


def chart(place: Environment, metric: str, training: bool) -> Chart | None:
    def own_curve(result: Result) -> Points:
        curve = result.training.get(metric, []) if training else result.curve(metric)
        return spread(curve, MOST_POINTS)

    combine = training_curve if training else evaluation_curve
    curves = {arm: knots for arm in place.arms[:COLOURS] if (knots := combine(arm, metric))}
    if not curves:
        return None
    singly = {
        result: curve
        for arm in curves
        for result in arm.seeds
        if not result.is_complete or (len(curves) == 1 and 1 < len(arm.seeds) <= _MOST_SEEDS_DRAWN)
        if (curve := own_curve(result))
    }
    # A band over few seeds can be many times as wide as the curves, and is cut at the edge.
    points = [point for arm in curves for result in arm.seeds for point in own_curve(result)]
    bands = [knots for arm, knots in curves.items() if len(arm.seeds) == 1]
    points += [(k.step, v) for knots in bands for k in knots for v in (k.low, k.high)]
    baseline = place.baseline(metric, training)
    ends = [result.summary.steps for arm in curves for result in arm.seeds]
    x = Axis.over([0, *ends, *(step for step, _ in points)], parts=4)
    y = Axis.over([baseline, *(value for _, value in points)]).padded()

    def path(points: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{x.at(step):g},{100 - y.at(value):.4g}" for step, value in points)

    lines = []
    for arm, knots in reversed(curves.items()):  # the best on top
        middle = [(knot.step, knot.value) for knot in knots]
        whole = sum(not knot.is_thinned for knot in knots)
        drawn = {result: singly[result] for result in arm.seeds if result in singly}
        stops = {result: curve[-1] for result, curve in drawn.items() if not result.is_complete}
        dotted = knots if len(knots) <= (1 if training else 25) else []
        line = Line(
            arm.recipe,
            band=path(
                [*((k.step, k.low) for k in knots), *((k.step, k.high) for k in knots[::-1])]
            ),
            solid=path(middle[:whole]),
            dashed=path(middle[max(0, whole - 1) :]) if whole < len(knots) else "",
            seeds=[path(curve) for curve in drawn.values()][:_MOST_SEEDS_DRAWN],
            dots=[(x.at(knot.step), y.at(knot.value), knot) for knot in dotted],
            crosses=[(x.at(step), y.at(value), result) for result, (step, value) in stops.items()],
        )
        lines.append(line)
    return Chart(x, y, lines, baseline)


def score_axis(place: Environment, metric: str) -> Axis:
    samples = [sample for arm in place.arms for sample in (arm.best, arm.last)]
    values = [value for sample in samples for value in sample.values.values()]
    values += [end for s in samples if s.estimate for end in s.estimate.interval or ()]
    return Axis.over([place.baseline(metric), *values], parts=4).padded()


def _tick(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size and (size > 1e3 or value % 100 == 0):
            return f"{value / size:g}{letter}"
    return f"{value:g}"
