"""The one translation from what agents choose to what environments take.

An agent's action is a flat row: numbers of about -1 to 1 for a Box, and otherwise one index
from zero for each part of the action. Training, evaluation and exports all pass through here.
"""

from typing import Any

import numpy as np
from gymnasium import spaces as gs

from rollyard.core.protocols import Array
from rollyard.envs.observations import categories_of

_NO_REAL_BOUND = 1e9  # such as the largest float32, which environments write for "none"


class Continuous:
    """A Box. -1 to 1 spans an entry that has two bounds; any other entry is only shifted."""

    def __init__(self, space: gs.Box) -> None:
        self._space = space
        self.low = low = space.low.ravel().astype(np.float64)
        self.high = high = space.high.ravel().astype(np.float64)
        self.whole = np.dtype(space.dtype).kind != "f"
        self.size = low.size

        has_low, has_high = np.abs(low) < _NO_REAL_BOUND, np.abs(high) < _NO_REAL_BOUND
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
    """A Discrete, MultiDiscrete or MultiBinary: parts that each choose one of a few options."""

    def __init__(self, space: gs.Space[Any]) -> None:
        self._space = space
        self._shape = tuple(space.shape or ())
        categories = categories_of(space)
        binary = categories is None
        parts = int(np.prod(self._shape))
        self.start, sizes = categories or (np.zeros(parts, np.int64), np.full(parts, 2))
        self.options: Array = np.arange(sizes.max()) < sizes[:, None]
        """`[part, option]`: which options exist. Parts are padded to the longest."""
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
        shifted: Array = actions + self.start
        return shifted.astype(self._space.dtype).reshape(len(actions), *self._shape)

    def from_env(self, actions: Array) -> Array:
        indices: Array = actions.reshape(len(actions), -1).astype(np.int64) - self.start
        return indices


def actions_of(space: gs.Space[Any]) -> Continuous | Choices:
    return Continuous(space) if isinstance(space, gs.Box) else Choices(space)
