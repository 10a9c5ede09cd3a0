"""A recipe's learning curve, from those of its seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollyard.tasks.reports.report import OVERSHOOT, Arm
from rollyard.tasks.reports.run_results import MOST_POINTS, Points, spread
from rollyard.tasks.reports.statistics import interquartile_mean


class CurvePoint(NamedTuple):
    step: float
    value: float
    low: float
    high: float
    is_thinned: bool = False
    """Whether a seed has ended before this step."""


def evaluation_curve(arm: Arm, metric: str) -> list[CurvePoint]:
    """With a single seed, the band is the interval over each evaluation's episodes."""
    if len(arm.seeds) > 1:
        return combined([result.curve(metric) for result in arm.seeds])
    scores = {e.step: e.score for e in arm.seeds[0].evaluations.values()}
    return [
        CurvePoint(step, mean, *(scores[int(step)].interval_of(metric) or (mean, mean)))
        for step, mean in spread(arm.seeds[0].curve(metric), MOST_POINTS)
    ]


def training_curve(arm: Arm, metric: str) -> list[CurvePoint]:
    curves = [result.training.get(metric, []) for result in arm.seeds]
    # A run lasts beyond the end of its last episode.
    return combined(curves, [result.summary.steps for result in arm.seeds])


def combined(curves: Sequence[Points], ends: Sequence[float] = ()) -> list[CurvePoint]:
    """The interquartile mean at the longest one's steps. No curve is carried past its run's end.

    The band is its interval, or the seeds' range where it has none.
    """
    ends = ends or [curve[-1][0] if curve else 0 for curve in curves]
    longest = max(curves, key=lambda curve: curve[-1][0] if curve else 0)
    steps = np.array([step for step, _ in spread(longest, MOST_POINTS)])
    table = np.full((len(curves), len(steps)), np.nan)
    for row, curve, end in zip(table, curves, ends, strict=True):
        if curve:
            covered = (curve[0][0] <= steps * OVERSHOOT) & (steps <= end * OVERSHOOT)
            row[covered] = np.interp(steps[covered], *np.transpose(curve))
    knots = []
    for step, column in zip(steps.tolist(), table.T, strict=True):
        values = column[~np.isnan(column)].tolist()
        if values and (estimate := interquartile_mean([values])):
            value, interval = estimate
            low, high = interval or (min(values), max(values))
            knots.append(CurvePoint(step, value, low, high, step > min(ends) * OVERSHOOT))
    return knots
