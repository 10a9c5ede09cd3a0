"""Translates between the actions that agents choose and those that environments take.

An agent's action is a flat row: an index from zero for each discrete part, and then numbers of
about -1 to 1 for the entries of Boxes. Training, evaluation and exports all pass through here.
For a Dict or Tuple, the environment's action is a row too, as `ActionRows` lays it out.
"""

from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces as gs
from numpy.typing import DTypeLike

from rollyard.core.protocols import Array
from rollyard.envs.config import VERSION
from rollyard.envs.observations import categories_of
from rollyard.envs.portable.nesting import CONTAINERS, Space, leaves

_LARGE = 1e9  # no smaller bound stands for infinity
_HUGE = 1e30  # as the largest float32 is
_INTEGER_EXTREMES = 2.0 ** np.array([31, 63])


class Continuous:
    """Box actions. -1 to 1 spans an entry that has two bounds; any other is only shifted."""

    def __init__(self, space: Space, version: int = VERSION) -> None:
        """Covers the Boxes among the leaves of the action space."""
        boxes = [leaf for _, leaf in leaves(space) if isinstance(leaf, gs.Box)]
        sizes = [box.low.size for box in boxes]
        self.low = low = np.concatenate([box.low.ravel() for box in boxes], dtype=np.float64)
        self.high = high = np.concatenate([box.high.ravel() for box in boxes], dtype=np.float64)
        self.whole: Array = np.repeat([np.dtype(box.dtype).kind != "f" for box in boxes], sizes)
        self.size = self.width = low.size
        self._has_whole = bool(self.whole.any())
        self._shape, self._dtype = _layout(space, self.width)

        if version > 1:
            largest = np.repeat([_largest(np.dtype(box.dtype)) for box in boxes], sizes)
            has_low = ~_means_infinity(-low, -high, largest)
            has_high = ~_means_infinity(high, low, largest)
        else:
            has_low, has_high = np.abs(low) < _LARGE, np.abs(high) < _LARGE
        self.bounded: Array = has_low & has_high
        start = np.where(has_low, low, np.where(has_high, high - 2, -1))
        end = np.where(has_high, high, start + 2)
        self.centre = (start + end) / 2
        # Whole numbers are rounded, so the outermost need half a unit more for a fair share.
        self.radius = (end - start) / 2 + 0.5 * self.whole

    def to_env(self, actions: Array) -> Array:
        """`[batch, size]` to `[batch, *space.shape]`, always within the bounds."""
        scaled = self.centre + self.radius * actions
        if self._has_whole:
            scaled = np.where(self.whole, np.rint(scaled), scaled)
        clipped: Array = np.minimum(np.maximum(scaled, self.low), self.high)
        return clipped.astype(self._dtype).reshape(len(actions), *self._shape)

    def from_env(self, actions: Array, precision: DTypeLike = np.float32) -> Array:
        shifted = actions.reshape(len(actions), -1) - self.centre
        scaled: Array = shifted / np.where(self.radius > 0, self.radius, 1)
        return scaled.astype(precision)

    def exist(self, actions: Array) -> bool:
        """Whether `to_env` can take all of an agent's actions `[..., width]`."""
        return bool(np.isfinite(actions).all())


class Choices:
    """Discrete, MultiDiscrete or MultiBinary actions, whose parts each choose one option."""

    def __init__(self, space: Space) -> None:
        """Covers the other leaves of the action space."""
        discrete = [leaf for _, leaf in leaves(space) if not isinstance(leaf, gs.Box)]
        self.start, self.sizes = map(np.concatenate, zip(*map(_options_of, discrete), strict=True))
        self.options: Array = np.arange(self.sizes.max()) < self.sizes[:, None]
        """`[part, option]`: which options exist. Parts are padded to the longest."""
        self.is_padded = not self.options.all()
        self.width = len(self.sizes)
        self._is_shifted = bool(self.start.any())
        self._shape, self._dtype = _layout(space, self.width)

    def to_env(self, actions: Array) -> Array:
        """`[batch, part]` to `[batch, *space.shape]`."""
        shifted: Array = actions + self.start if self._is_shifted else actions
        return shifted.astype(self._dtype).reshape(len(actions), *self._shape)

    def from_env(self, actions: Array, precision: DTypeLike = np.float32) -> Array:
        indices: Array = actions.reshape(len(actions), -1).astype(np.int64) - self.start
        return indices

    def exist(self, actions: Array) -> bool:
        return bool(np.all((actions >= 0) & (actions < self.sizes) & (actions % 1 == 0)))


class Mixed:
    """A Dict or Tuple of both kinds. An agent's row holds its indices as floats."""

    def __init__(self, choices: Choices, continuous: Continuous) -> None:
        self.choices, self.continuous = choices, continuous
        self.width = choices.width + continuous.width

    def split(self, actions: Array) -> tuple[Array, Array]:
        """`[batch, width]` as the columns of the discrete parts, and those of the Boxes."""
        first, rest = np.split(np.arange(self.width), [self.choices.width])
        return actions.take(first, axis=1), actions.take(rest, axis=1)

    def join(self, indices: Array, numbers: Array) -> Array:
        return np.concatenate([indices.astype(numbers.dtype), numbers], axis=1)

    def to_env(self, actions: Array) -> Array:
        indices, numbers = self.split(actions)
        return self.join(self.choices.to_env(indices), self.continuous.to_env(numbers))

    def from_env(self, actions: Array, precision: DTypeLike = np.float32) -> Array:
        values, numbers = self.split(actions)
        return self.join(
            self.choices.from_env(values), self.continuous.from_env(numbers, precision)
        )

    def exist(self, actions: Array) -> bool:
        indices, numbers = self.split(actions.reshape(-1, self.width))
        return self.choices.exist(indices) and self.continuous.exist(numbers)


Actions: TypeAlias = Continuous | Choices | Mixed


def actions_of(space: Space, version: int) -> Actions:
    """To an agent, a Dict or Tuple with one kind of leaf is like one Box or one MultiDiscrete."""
    is_box = [isinstance(leaf, gs.Box) for _, leaf in leaves(space)]
    if all(is_box):
        return Continuous(space, version)
    return Mixed(Choices(space), Continuous(space, version)) if any(is_box) else Choices(space)


def _layout(space: Space, width: int) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and type of one action as `to_env` gives it."""
    if isinstance(space, CONTAINERS):
        return (width,), np.dtype(np.float64)
    return tuple(space.shape or ()), np.dtype(space.dtype)


def _options_of(leaf: Space) -> tuple[Array, Array]:
    """For each part of a discrete leaf, its first value and its number of options."""
    switches = int(np.prod(leaf.shape or ()))
    return categories_of(leaf) or (np.zeros(switches, np.int64), np.full(switches, 2))


def _largest(dtype: np.dtype[Any]) -> float:
    """The type's largest value, or infinity for bytes and int16, whose whole range is in use."""
    if dtype.kind == "f":
        return float(np.finfo(dtype).max)
    return float(np.iinfo(dtype).max) if dtype.itemsize > 2 else np.inf


def _means_infinity(high: Array, low: Array, largest: Array) -> Array:
    """Which upper bounds are infinite, the type's extreme, or large and round on both sides."""
    is_extreme = (high >= np.minimum(largest, _HUGE)) | (high == _INTEGER_EXTREMES[-1])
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
