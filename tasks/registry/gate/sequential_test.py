"""The gate's sequential test, which keeps its error rate whenever it is stopped.

This is testing by betting (Waudby-Smith and Ramdas, https://arxiv.org/abs/2010.09686). To show that
the mean of x exceeds m, given that x is never below `lowest`, let y = (x - m) / (m - lowest), which
is at least -1. A wealth of 1 is split among some stakes c, and each observation multiplies each
part by 1 + c y. If the mean is at most m, the wealth is a non-negative supermartingale, so by
Ville's inequality it ever reaches 1 / error with a probability of at most `error`.

That holds for any bounded distribution. To show that a mean is below something, negate the values.

Values are `[..., episode]` and every other array is `[...]`. The gate has no leading axis, and the
simulation of its error rates has one for its trials.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from rollyard.core.protocols import Array
from rollyard.tasks.config.gate import GateConfig, Requirement
from rollyard.tasks.records.score_ranges import Ranges

_STAKES = np.array([0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 0.99])
# The highest stake is the best one whenever the range is wide beside the noise, as it usually is.
_SHARES = np.array([1, 1, 1, 1, 1, 1, 1, 5]) / 12
_BISECTIONS = 60
GAIN_ERROR = 0.025
"""The error rate on each side of the gain's 95% interval."""
LIMIT_ERROR = 0.05


@dataclass(frozen=True)
class Finding:
    """What the episodes show about one mean: of the gain, or of a limited metric."""

    low: Array
    high: Array
    """The range of an episode's values that the test has allowed for."""
    passes: Array
    fails: Array


@dataclass(frozen=True)
class LimitFinding(Finding):
    required: Requirement

    @property
    def worst(self) -> float:
        """The end of the range that lies on the wrong side of the limit."""
        return float(self.low if self.required.sign > 0 else self.high)


@dataclass(frozen=True)
class Assessment:
    """The findings at one look, and what they allow together."""

    gain: Finding | None
    """None if there is no incumbent."""
    limits: list[LimitFinding]
    promotes: Array
    rejects: Array
    is_within_margin: Array
    """Whether the gain is shown to be below a margin, so that more episodes would not promote."""
    is_final: Array


def looks(gate: GateConfig) -> Iterator[int]:
    """The counts of episodes after which the gate may stop."""
    count = gate.episodes
    while count < gate.most_episodes:
        yield count
        count += count // 4
    yield gate.most_episodes


def assess(
    candidate: Mapping[str, Array], incumbent: Array | None, gate: GateConfig, seen: Ranges
) -> Assessment:
    """Tests the gain and every limit on the episodes that have been played so far.

    `incumbent` holds its returns on the candidate's seeds, and `seen` the earlier episodes' ranges.
    """
    returns = candidate["return"]
    both = returns if incumbent is None else np.concatenate([returns, incumbent], axis=-1)
    gain, is_within_margin = None, np.zeros(returns.shape[:-1], bool)
    if incumbent is not None:
        low, high = value_range(both, gate.range, seen.get("return"))
        differences, lowest = returns - incumbent, low - high
        better = shows_above(differences, gate.margin, lowest, GAIN_ERROR)
        gain = Finding(low, high, better, shows_above(-differences, 0, lowest, GAIN_ERROR))
        if gate.margin:
            is_within_margin = ~better & shows_above(-differences, -gate.margin, lowest, GAIN_ERROR)
    limits = []
    for required in gate.requirements():
        values = candidate[required.name]
        sample = both if required.name == "return" else values
        low, high = value_range(sample, required.range, seen.get(required.name))
        limits.append(_test_limit(values, low, high, required))

    promotes, rejects = np.ones_like(is_within_margin), np.zeros_like(is_within_margin)
    for finding in [*([gain] if gain else []), *limits]:
        promotes, rejects = promotes & finding.passes, rejects | finding.fails
    is_final = promotes | rejects | is_within_margin | (returns.shape[-1] >= gate.most_episodes)
    return Assessment(gain, limits, promotes & ~rejects, rejects, is_within_margin, is_final)


def value_range(
    values: Array, declared: tuple[float, float] | None, seen: tuple[float, float] | None
) -> tuple[Array, Array]:
    """The declared range, or else the one seen so far. Values that are all 0 or 1 are a rate."""
    low, high = values.min(axis=-1), values.max(axis=-1)
    if known := declared or seen:  # a value may pass a declared range by a rounding error
        low, high = np.minimum(low, known[0]), np.maximum(high, known[1])
    is_rate = np.isin(low, (0, 1)) & np.isin(high, (0, 1)) & (declared is None)
    return np.where(is_rate, 0.0, low), np.where(is_rate, 1.0, high)


def shows_above(values: Array, threshold: ArrayLike, lowest: ArrayLike, error: float) -> Array:
    """Whether the values show that their mean is above the threshold."""
    return _is_enough(_growth(values, threshold, lowest), error)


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
    each = _growth(np.array([value]), threshold, lowest)
    few, enough = 0, 1
    while not _is_enough(enough * each, error):
        few, enough = enough, 2 * enough
        if enough > 2**53:
            return math.inf
    while enough - few > 1:
        middle = (few + enough) // 2
        few, enough = (few, middle) if _is_enough(middle * each, error) else (middle, enough)
    return enough


def _test_limit(values: Array, low: Array, high: Array, required: Requirement) -> LimitFinding:
    """A `max` is tested as a `min` of the negated values."""
    worst, best = (low, high) if required.sign > 0 else (-high, -low)
    values, threshold = required.sign * values, required.sign * required.limit
    # One infinite value makes the mean infinite, and NaN breaks either kind of limit.
    is_broken = ~(values > -np.inf).all(axis=-1)
    is_met = (values == np.inf).any(axis=-1) | (worst >= threshold)
    finite = np.where(np.isfinite(values), values, threshold)
    passes = is_met | shows_above(finite, threshold, worst, LIMIT_ERROR)
    fails = is_broken | (~passes & shows_above(-finite, -threshold, -best, LIMIT_ERROR))
    return LimitFinding(low, high, passes & ~fails, fails, required)


def _growth(values: Array, threshold: ArrayLike, lowest: ArrayLike) -> Array:
    """The logarithm of the factor by which each stake's wealth has grown: `[..., stake]`."""
    threshold, lowest = np.asarray(threshold, float), np.asarray(lowest, float)
    room = threshold - lowest
    y = (values - threshold[..., None]) / np.where(room > 0, room, np.inf)[..., None]
    grown = np.stack([np.log1p(stake * y).sum(axis=-1) for stake in _STAKES], axis=-1)
    # With no room below the threshold, a single value above it shows that the mean is.
    is_certain = (room <= 0) & (values > threshold[..., None]).any(axis=-1)
    return np.where(is_certain[..., None], np.inf, grown)


def _is_enough(grown: Array, error: float) -> Array:
    """Whether the wealth's growth shows that the mean is above its threshold."""
    return np.asarray(logsumexp(grown, b=_SHARES, axis=-1) >= -math.log(error))
