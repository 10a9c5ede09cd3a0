"""Translates between the actions that agents choose and those that environments take.

An agent's action is a flat row: numbers of about -1 to 1 for a Box, and otherwise one index
from zero for each part of the action. Training, evaluation and exports all pass through here.
"""

from typing import Any

import numpy as np
from gymnasium import spaces as gs

from rollyard.core.protocols import Array
from rollyard.envs.config import VERSION
from rollyard.envs.observations import categories_of

_LARGE = 1e9  # no smaller bound stands for infinity
_HUGE = 1e30  # as the largest float32 is
_INTEGER_EXTREMES = 2.0 ** np.array([31, 63])


class Continuous:
    """Box actions. -1 to 1 spans an entry that has two bounds; any other is only shifted."""

    def __init__(self, space: gs.Box, version: int = VERSION) -> None:
        self._space = space
        self.low = low = space.low.ravel().astype(np.float64)
        self.high = high = space.high.ravel().astype(np.float64)
        self.whole = np.dtype(space.dtype).kind != "f"
        self.size = low.size

        if version > 1:
            largest = _largest(np.dtype(space.dtype))
            has_low = ~_means_infinity(-low, -high, largest)
            has_high = ~_means_infinity(high, low, largest)
        else:
            has_low, has_high = np.abs(low) < _LARGE, np.abs(high) < _LARGE
        self.bounded: Array = has_low & has_high
        start = np.where(has_low, low, np.where(has_high, high - 2, -1))
        end = np.where(has_high, high, start + 2)
        self.centre = (start + end) / 2
        # Whole numbers are rounded, so the outermost need half a unit more for a fair share.
        self.radius = (end - start) / 2 + (0.5 if self.whole else 0)

    def to_env(self, actions: Array) -> Array:
        """`[batch, size]` to `[batch, *space.shape]`, always within the bounds."""
        scaled = self.centre + self.radius * actions
        if self.whole:
            scaled = np.rint(scaled)
        clipped: Array = np.minimum(np.maximum(scaled, self.low), self.high)
        return clipped.astype(self._space.dtype).reshape(len(actions), *self._space.shape)

    def from_env(self, actions: Array) -> Array:
        shifted = actions.reshape(len(actions), -1) - self.centre
        scaled: Array = shifted / np.where(self.radius > 0, self.radius, 1)
        return scaled.astype(np.float32)


class Choices:
    """Discrete, MultiDiscrete or MultiBinary actions, whose parts each choose one option."""

    def __init__(self, space: gs.Space[Any]) -> None:
        self._space = space
        self._shape = tuple(space.shape or ())
        categories = categories_of(space)
        binary = categories is None
        parts = int(np.prod(self._shape))
        self.start, sizes = categories or (np.zeros(parts, np.int64), np.full(parts, 2))
        self.options: Array = np.arange(sizes.max()) < sizes[:, None]
        """`[part, option]`: which options exist. Parts are padded to the longest."""
        self.is_padded = not self.options.all()
        self._is_shifted = bool(self.start.any())
        self.mask_size = parts if binary else int(sizes.sum())
        # For each option: its entry in a mask, and whether it needs none, as a switch's "off".
        counted = self.options.cumsum().reshape(self.options.shape) - 1
        self._entry = counted // 2 if binary else counted
        self._always = self.options & binary & (counted % 2 == 0)

    def allowed(self, mask: Array) -> Array:
        """`[batch, part, option]` from the environment's mask `[batch, ...]`."""
        flags = mask.reshape(len(mask), -1).astype(bool).take(self._entry, axis=1)
        allowed: Array = np.logical_or(np.logical_and(flags, self.options), self._always)
        return allowed

    def to_env(self, actions: Array) -> Array:
        """`[batch, part]` to `[batch, *space.shape]`."""
        shifted: Array = actions + self.start if self._is_shifted else actions
        return shifted.astype(self._space.dtype).reshape(len(actions), *self._shape)

    def from_env(self, actions: Array) -> Array:
        indices: Array = actions.reshape(len(actions), -1).astype(np.int64) - self.start
        return indices


def _largest(dtype: np.dtype[Any]) -> float:
    """The type's largest value, or infinity for bytes and int16, whose whole range is in use."""
    if dtype.kind == "f":
        return float(np.finfo(dtype).max)
    return float(np.iinfo(dtype).max) if dtype.itemsize > 2 else np.inf


def _means_infinity(high: Array, low: Array, largest: float) -> Array:
    """Which upper bounds are infinite, the type's extreme, or large and round on both sides."""
    is_extreme = (high >= min(largest, _HUGE)) | (high == _INTEGER_EXTREMES[-1])
    is_lopsided = low < high / 1000  # a range far from zero, such as 2e9 to 2**31, is meant
    is_open: Array = np.isinf(high) | (is_extreme & is_lopsided)
    return is_open | (_is_round(high) & _is_round(-low))


def _is_round(bound: Array) -> Array:
    """Which bounds are close to 1e9, 1e10 and so on, or to an integer type's extreme."""
    bound = bound.clip(_LARGE / 2, _HUGE)
    is_power_of_ten = np.isclose(np.log10(bound), np.rint(np.log10(bound)), 0, 1e-7)
    is_extreme = np.isclose(bound[:, None], _INTEGER_EXTREMES, 1e-7).any(axis=1)
    is_round: Array = is_power_of_ten | is_extreme
    return is_round
