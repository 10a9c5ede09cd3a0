"""The 95% interval of a mean over episodes. `benchmarks/coverage.py` measures how often it holds.

SciPy is imported late, so that a command that shows no interval does not wait for it.
"""

import math
from collections.abc import Sequence

import numpy as np

from rollyard.core.protocols import Array

_QUANTILE = 0.975
_STUDENT_QUANTILE = 0.98
"""Ten skewed returns understate their skew. At 0.975, exponential ones are covered in under 94%."""
_ROUNDING = 1e-9


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """None for fewer than two values, or if one is infinite."""
    sample = np.array(values, float)
    if len(sample) < 2 or not np.isfinite(sample).all():
        return None
    unit = float(sample[np.abs(sample).argmax()]) or 1.0
    sample /= unit
    ones = sample > 1 - _ROUNDING
    if (ones | (np.abs(sample) < _ROUNDING)).all():
        # A rate, in some unit. Values that are all equal are read so too: having no spread, they
        # would otherwise get an interval of no width, however few they are.
        count, successes = len(sample), int(ones.sum())
        ends = 1 - _rate_bound(count - successes, count), _rate_bound(successes, count)
    else:
        ends = -_upper_bound(-sample), _upper_bound(sample)
    low, high = sorted(unit * end + 0 for end in ends)
    return low, high


def _rate_bound(successes: int, count: int) -> float:
    """Clopper and Pearson's upper bound."""
    from scipy.special import betaincinv

    if successes == count:
        return 1.0
    return float(betaincinv(successes + 1, count - successes, _QUANTILE))


def _upper_bound(sample: Array) -> float:
    return max(_student_bound(sample), _beta_bound(sample))


def _student_bound(sample: Array) -> float:
    """With Hall's correction for skew, where that widens it."""
    from scipy.special import stdtrit

    count, mean, deviation = len(sample), sample.mean(), sample.std(ddof=1)
    skew = max(0.0, np.mean(((sample - mean) / deviation) ** 3))
    a = skew / (3 * math.sqrt(count))
    q = stdtrit(count - 1, _STUDENT_QUANTILE) + a / 2
    u = np.cbrt(1 - 3 * a * q)
    return float(mean + deviation / math.sqrt(count) * 3 * q / (u * u + u + 1))


def _beta_bound(sample: Array) -> float:
    """Allows for the highest value to be more frequent than it was, as a rate's bound does.

    It is a quantile of the mean under Dirichlet weights, with half an episode more at the highest
    value, by the beta distribution that has the same mean and variance.
    """
    from scipy.special import betaincinv

    lowest, width = sample.min(), np.ptp(sample)
    shares = np.append((sample - lowest) / width, 1)
    weights = np.append(np.ones(len(sample)), 0.5)
    mean = np.average(shares, weights=weights)
    variance = np.average((shares - mean) ** 2, weights=weights) / (weights.sum() + 1)
    size = mean * (1 - mean) / variance - 1
    return float(lowest + width * betaincinv(mean * size, (1 - mean) * size, _QUANTILE))
