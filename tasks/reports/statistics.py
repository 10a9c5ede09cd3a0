"""Statistics over seeds. A stratum is one environment's scores, which may be infinite.

The estimates are `rliable`'s. Its bootstrap cannot leave the range of the seeds, so the intervals
are not. `benchmarks/coverage.py` measures how often they hold.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple, TypeAlias

import numpy as np

from rollyard.tasks.records.scores import mean_of

FEWEST_SEEDS = 3
"""Two seeds say too little of how scores spread."""
ERROR = 0.05
_STUDENT_QUANTILE = 0.985
"""At 0.975, five seeds' uniform scores are covered in only 91%."""
Strata: TypeAlias = Sequence[Sequence[float]]


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None
    """The 95% interval, if every stratum has `FEWEST_SEEDS`."""


def interquartile_mean(strata: Strata) -> Estimate | None:
    """The interquartile mean of all scores, with Tukey and McLaughlin's trimmed t interval.

    There is no estimate if the middle half holds both `inf` and `-inf`, and no interval if it
    holds either, or has no spread.
    """
    scores = np.sort(np.concatenate(strata))
    kept = scores[len(scores) // 4 : len(scores) - len(scores) // 4]
    if (value := mean_of(kept.tolist())) is None:
        return None
    radius = None if _are_few(strata) else _radius(strata, kept.tolist())
    return Estimate(value, (value - radius, value + radius) if radius else None)


def improvement(ours: Strata, theirs: Strata) -> Estimate:
    """The chance that a run of ours beats one of theirs in a random stratum. Ties count half.

    In a stratum its variance is at most p (1 - p) / n, with n the fewer seeds, however the scores
    are distributed (Birnbaum and Klose). So the interval is Wilson's, corrected for continuity.
    """
    value, step = _chance(ours, theirs)
    if _are_few([*ours, *theirs]):
        return Estimate(value, None)
    fewer = [min(len(x), len(y)) for x, y in zip(ours, theirs, strict=True)]
    count = len(fewer) ** 2 / sum(1 / n for n in fewer)
    low, high = _wilson(value - step / 2, count), 1 - _wilson(1 - value - step / 2, count)
    return Estimate(value, (low, high))


def is_better(ours: Strata, theirs: Strata, pairs: int = 1) -> bool:
    """Whether the seeds show that ours is better, when so many `pairs` are compared in all.

    The interval of `improvement` has to lie above a half, and Mann and Whitney's test has to agree
    after Bonferroni's correction. So equal recipes have a winner in at most `ERROR` of reports.
    """
    interval = improvement(ours, theirs).interval
    if not interval or interval[0] <= 0.5:
        return False
    value, step = _chance(ours, theirs)
    sizes = [(len(x), len(y)) for x, y in zip(ours, theirs, strict=True)]
    deviation = math.sqrt(sum((m + n + 1) / (12 * m * n) for m, n in sizes)) / len(sizes)
    return 2 * NormalDist(0.5, deviation).cdf(1 - value + step / 2) <= ERROR / pairs


def _are_few(strata: Strata) -> bool:
    return min(map(len, strata)) < FEWEST_SEEDS


def _radius(strata: Strata, kept: Sequence[float]) -> float | None:
    """Half of the interval's width, from each stratum's winsorised variance, after Welch."""
    from scipy.special import stdtrit  # late, for commands that show no interval

    lowest, width = kept[0], kept[-1] - kept[0]
    if not math.isfinite(width) or math.isclose(lowest, kept[-1]):
        return None
    total = shares = 0.0
    for stratum in strata:
        scores = np.sort(stratum)  # so that the order in which runs are named changes nothing
        winsorised = np.clip(scores, lowest, kept[-1])
        freedom = max(1, min(int((winsorised == scores).sum()), len(kept)) - 1)
        squares = len(scores) * float(np.var((winsorised - lowest) / width))
        variance = squares / len(kept) ** 2 * (freedom + 1) / freedom
        total, shares = total + variance, shares + variance**2 / freedom
    if total < 1e-18:
        return None
    return width * math.sqrt(total) * float(stdtrit(total**2 / shares, _STUDENT_QUANTILE))


def _chance(ours: Strata, theirs: Strata) -> tuple[float, float]:
    """The probability of improvement, and the most that one pair of runs adds to it."""
    wins = [
        np.greater.outer(x, y) + np.equal.outer(x, y) / 2  # [ours, theirs]
        for x, y in zip(ours, theirs, strict=True)
    ]
    step = 1 / (len(wins) * min(table.size for table in wins))
    return float(np.mean([table.mean() for table in wins])), step


def _wilson(share: float, count: float) -> float:
    """The lower bound of Wilson's interval."""
    if share <= 0:
        return 0.0
    k = NormalDist().inv_cdf(1 - ERROR / 2) ** 2 / count
    return (share + k / 2 - math.sqrt(k * share * (1 - share) + k * k / 4)) / (1 + k)
