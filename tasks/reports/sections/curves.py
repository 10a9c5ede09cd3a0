"""The section "Learning curves": each recipe's curve over its seeds, and the charts of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollyard.tasks.reports.charts import COLOURS, Axis, Chart, Line, Marker
from rollyard.tasks.reports.formatting import number
from rollyard.tasks.reports.report_data import OVERSHOOT, Arm, Environment
from rollyard.tasks.reports.run_results import MOST_POINTS, Points, RunResult, subsample
from rollyard.tasks.reports.statistics import interquartile_mean

_MOST_SEEDS_DRAWN = 10
_MOST_DOTS = 25


class CurvePoint(NamedTuple):
    step: float
    value: float
    low: float
    high: float
    lacks_seeds: bool = False
    """Whether a seed has ended before this step."""


def chart(env: Environment, metric: str, training: bool, ringed: int | None = None) -> Chart | None:
    """The chart of an environment's leading recipes. The dot at step `ringed` gets a ring."""
    combine = training_curve if training else evaluation_curve
    curves = {arm: curve for arm in env.arms[: len(COLOURS)] if (curve := combine(arm, metric))}
    if not curves:
        return None
    seed_curves = {
        run: subsample(run.training.get(metric, []) if training else run.curve(metric), MOST_POINTS)
        for arm in curves
        for run in arm.seeds
    }
    # A band over few seeds can be many times as wide as the curves, and is cut at the edge.
    points = [point for curve in seed_curves.values() for point in curve]
    bands = [curve for arm, curve in curves.items() if len(arm.seeds) == 1]
    points += [(p.step, end) for curve in bands for p in curve for end in (p.low, p.high)]
    baseline = env.baseline(metric, training)
    ends = [run.summary.steps for run in seed_curves]
    x = Axis.over([0, *ends, *(step for step, _ in points)], parts=4)
    y = Axis.over([baseline, *(value for _, value in points)]).padded()

    lines = []
    for arm, curve in reversed(curves.items()):  # the best on top
        shows_all = len(curves) == 1 and 1 < len(arm.seeds) <= _MOST_SEEDS_DRAWN
        drawn = [
            run for run in arm.seeds if seed_curves[run] and (shows_all or not run.is_complete)
        ]
        line = _line(arm, curve, {run: seed_curves[run] for run in drawn})
        if len(curve) <= (1 if training else _MOST_DOTS):
            line = line._replace(dots=[_dot(point, point.step == ringed) for point in curve])
        lines.append(line)
    return Chart(x, y, lines, baseline)


def evaluation_curve(arm: Arm, metric: str) -> list[CurvePoint]:
    """The evaluations over seeds. With one seed, the band is the interval over its episodes."""
    if len(arm.seeds) > 1:
        return _over_seeds([result.curve(metric) for result in arm.seeds])
    scores = {e.step: e.score for e in arm.seeds[0].evaluations.values()}
    return [
        CurvePoint(step, mean, *(scores[int(step)].interval_of(metric) or (mean, mean)))
        for step, mean in subsample(arm.seeds[0].curve(metric), MOST_POINTS)
    ]


def training_curve(arm: Arm, metric: str) -> list[CurvePoint]:
    curves = [result.training.get(metric, []) for result in arm.seeds]
    # A run lasts beyond the end of its last episode.
    return _over_seeds(curves, [result.summary.steps for result in arm.seeds])


def _over_seeds(curves: Sequence[Points], ends: Sequence[float] = ()) -> list[CurvePoint]:
    """The interquartile mean at the longest curve's steps.

    No curve is carried past its run's end. The band is the mean's interval, or the seeds' range
    where there is no interval.
    """
    ends = ends or [curve[-1][0] if curve else 0 for curve in curves]
    longest = max(curves, key=lambda curve: curve[-1][0] if curve else 0)
    steps = np.array([step for step, _ in subsample(longest, MOST_POINTS)])
    table = np.full((len(curves), len(steps)), np.nan)
    for row, curve, end in zip(table, curves, ends, strict=True):
        if curve:
            covered = (curve[0][0] <= steps * OVERSHOOT) & (steps <= end * OVERSHOOT)
            row[covered] = np.interp(steps[covered], *np.transpose(curve))
    points = []
    for step, column in zip(steps.tolist(), table.T, strict=True):
        values = column[~np.isnan(column)].tolist()
        if values and (estimate := interquartile_mean([values])):
            value, interval = estimate
            low, high = interval or (min(values), max(values))
            points.append(CurvePoint(step, value, low, high, step > min(ends) * OVERSHOOT))
    return points


def _line(arm: Arm, curve: list[CurvePoint], seeds: dict[RunResult, Points]) -> Line:
    """The line is dashed where some seeds have ended, and a cross ends each unfinished run."""
    means = [(point.step, point.value) for point in curve]
    whole = sum(not point.lacks_seeds for point in curve)
    return Line(
        arm.recipe.label,
        arm.recipe.rank,
        solid=means[:whole],
        dashed=means[max(0, whole - 1) :] if whole < len(curve) else [],
        band=[*((p.step, p.low) for p in curve), *((p.step, p.high) for p in reversed(curve))],
        thin=list(seeds.values())[:_MOST_SEEDS_DRAWN],
        crosses=[
            Marker(*points[-1], f"{run.name}: {run.summary.status}")
            for run, points in seeds.items()
            if not run.is_complete
        ],
    )


def _dot(point: CurvePoint, has_ring: bool) -> Marker:
    tooltip = f"{number(point.value)} at step {point.step:,.0f}"
    return Marker(point.step, point.value, tooltip, has_ring)
