"""A test of a mean that keeps its error rate for any bounded distribution, at any stopping time.

This is testing by betting (Waudby-Smith and Ramdas, https://arxiv.org/abs/2010.09686). To show that
the mean of x exceeds m, given that x is never below `lowest`, let y = (x - m) / (m - lowest), which
is at least -1. A wealth of 1 is split among some stakes c, and each observation multiplies each
part by 1 + c y. If the mean is at most m, the wealth is a non-negative supermartingale, so by
Ville's inequality it ever reaches 1 / error with a probability of at most `error`.

Values are `[..., episode]`, and every other array is `[...]`, so that a simulation can run all its
trials at once. To show that a mean is below something, negate the values.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from rollyard.core.protocols import Array

_STAKES = np.array([0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 0.99])
# The highest stake is the best one whenever the range is wide beside the noise, as it usually is.
_SHARES = np.array([1, 1, 1, 1, 1, 1, 1, 5]) / 12
_BISECTIONS = 60


def growth(values: Array, threshold: ArrayLike, lowest: ArrayLike) -> Array:
    """The logarithm of the factor by which each stake's wealth has grown: `[..., stake]`."""
    threshold, lowest = np.asarray(threshold, float), np.asarray(lowest, float)
    room = threshold - lowest
    y = (values - threshold[..., None]) / np.where(room > 0, room, np.inf)[..., None]
    grown = np.stack([np.log1p(stake * y).sum(axis=-1) for stake in _STAKES], axis=-1)
    # With no room below the threshold, a single value above it shows that the mean is.
    is_certain = (room <= 0) & (values > threshold[..., None]).any(axis=-1)
    return np.where(is_certain[..., None], np.inf, grown)


def is_enough(grown: Array, error: float) -> Array:
    """Whether a `growth` shows that the mean is above its threshold."""
    return np.asarray(logsumexp(grown, b=_SHARES, axis=-1) >= -math.log(error))


def shows_above(values: Array, threshold: ArrayLike, lowest: ArrayLike, error: float) -> Array:
    return is_enough(growth(values, threshold, lowest), error)


def lower_bound(values: Array, lowest: float, error: float) -> float:
    """The highest threshold that the mean of one sample, `[episode]`, is shown to reach."""
    if not math.isfinite(lowest) or not np.isfinite(values).all():
        return lowest
    low, high = lowest, float(values.mean())
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if shows_above(values, middle, lowest, error) else (low, middle)
    return low


def episodes_needed(value: float, threshold: float, lowest: float, error: float) -> float:
    """How many episodes show a mean above the threshold, if every one of them has this value."""
    if value <= threshold:
        return math.inf
    each = growth(np.array([value]), threshold, lowest)
    few, enough = 0, 1
    while not is_enough(enough * each, error):
        few, enough = enough, 2 * enough
        if enough > 2**53:
            return math.inf
    while enough - few > 1:
        middle = (few + enough) // 2
        few, enough = (few, middle) if is_enough(middle * each, error) else (middle, enough)
    return enough
