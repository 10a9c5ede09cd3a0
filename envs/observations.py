"""Observations as flat dicts of arrays, one entry for each leaf of the space."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gs

from rollyard.core.errors import EnvError, NonFiniteError
from rollyard.core.protocols import Array, Arrays


class Leaf:
    """A space that holds no further spaces, and the way to it through Dicts and Tuples."""

    def __init__(self, path: tuple[str | int, ...], space: gs.Space[Any]) -> None:
        self.path = path
        self.space = space
        self.name = ".".join(["observation", *map(str, path)])
        self.shape: tuple[int, ...] = tuple(space.shape or ())
        self.dtype = np.dtype(space.dtype)
        self._is_float = self.dtype.kind == "f"

    @functools.cached_property
    def categories(self) -> tuple[Array, Array] | None:
        """For a discrete space, the first value and the number of values of each entry."""
        return categories_of(self.space)

    def read(self, observation: Any) -> Array:
        """A checked copy of this leaf's value; environments may reuse their buffers."""
        try:
            for key in self.path:
                observation = observation[key]
            value = np.array(observation, self.dtype)
            if value.shape != self.shape:
                value = self._reshaped(value)
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            if isinstance(observation, float) and not np.isfinite(observation):
                raise NonFiniteError(f"{self.name} is {observation}") from None
            raise EnvError(f"{self.name} does not fit {self.space}: {error!r}") from None
        if self._is_float:
            if np.count_nonzero(np.isfinite(value)) != value.size:
                index = np.argwhere(~np.isfinite(value))[0].tolist()
                raise NonFiniteError(f"{self.name}{index or ''} is {value[tuple(index)]}")
        elif self.categories is not None:
            start, sizes = self.categories
            offsets = value.ravel() - start
            if np.count_nonzero((offsets < 0) | (offsets >= sizes)):
                raise EnvError(f"{self.name} is {value}, which is outside {self.space}")
        return value

    def _reshaped(self, value: Array) -> Array:
        """Forgive axes of length one, such as a bare number for a Box of shape (1,)."""
        if value.squeeze().shape != tuple(n for n in self.shape if n != 1):
            raise ValueError(f"its shape is {value.shape}")
        return value.reshape(self.shape)


def categories_of(space: gs.Space[Any]) -> tuple[Array, Array] | None:
    if isinstance(space, gs.Discrete):
        return np.array([space.start], np.int64), np.array([space.n], np.int64)
    if isinstance(space, gs.MultiDiscrete):
        return space.start.ravel().astype(np.int64), space.nvec.ravel().astype(np.int64)
    return None


def stack(rows: Sequence[Arrays]) -> Arrays:
    """Put dicts of arrays together along a new first axis."""
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}
