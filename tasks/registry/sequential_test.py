"""The gate's sequential test: when it looks at its episodes, and what they have shown by then.

Columns are `[..., episode]` and results are `[...]`. The gate has no leading axis, and the
simulation of its error rates has one for its trials.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from rollyard.core.protocols import Array
from rollyard.tasks.config.gate import GateConfig, Requirement
from rollyard.tasks.records.extremes import Ranges
from rollyard.tasks.registry.confidence_sequence import shows_above

GAIN_ERROR = 0.025
"""On each side of the gain's 95% interval."""
LIMIT_ERROR = 0.05


@dataclass(frozen=True)
class Finding:
    """Of the gain, or of one requirement."""

    low: Array
    high: Array
    """The range of an episode's values that the test has allowed for."""
    passes: Array
    fails: Array


@dataclass(frozen=True)
class Assessment:
    gain: Finding | None
    requirements: list[Finding]
    """In the order of `GateConfig.requirements`."""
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
    """`incumbent` has the returns on the candidate's seeds; `seen` is of earlier episodes."""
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
    requirements = []
    for required in gate.requirements():
        values = candidate[required.name]
        sample = both if required.name == "return" else values
        low, high = value_range(sample, required.range, seen.get(required.name))
        requirements.append(_requirement(values, low, high, required))

    promotes, rejects = np.ones_like(is_within_margin), np.zeros_like(is_within_margin)
    for finding in [*([gain] if gain else []), *requirements]:
        promotes, rejects = promotes & finding.passes, rejects | finding.fails
    is_final = promotes | rejects | is_within_margin | (returns.shape[-1] >= gate.most_episodes)
    return Assessment(gain, requirements, promotes & ~rejects, rejects, is_within_margin, is_final)


def value_range(
    values: Array, declared: tuple[float, float] | None, seen: tuple[float, float] | None
) -> tuple[Array, Array]:
    """The declared range, or else the one seen so far. Values that are all 0 or 1 are a rate."""
    low, high = values.min(axis=-1), values.max(axis=-1)
    if known := declared or seen:  # a value may pass a declared range by a rounding error
        low, high = np.minimum(low, known[0]), np.maximum(high, known[1])
    is_rate = np.isin(low, (0, 1)) & np.isin(high, (0, 1)) & (declared is None)
    return np.where(is_rate, 0.0, low), np.where(is_rate, 1.0, high)


def _requirement(values: Array, low: Array, high: Array, required: Requirement) -> Finding:
    """A `max` is tested as a `min` of the negated values."""
    worst, best = (low, high) if required.sign > 0 else (-high, -low)
    values, threshold = required.sign * values, required.sign * required.limit
    # One infinite value makes the mean infinite, and NaN breaks either kind of limit.
    is_broken = ~(values > -np.inf).all(axis=-1)
    is_met = (values == np.inf).any(axis=-1) | (worst >= threshold)
    finite = np.where(np.isfinite(values), values, threshold)
    passes = is_met | shows_above(finite, threshold, worst, LIMIT_ERROR)
    fails = is_broken | (~passes & shows_above(-finite, -threshold, -best, LIMIT_ERROR))
    return Finding(low, high, passes & ~fails, fails)
