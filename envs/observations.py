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
        self.key = self.name.removeprefix("observation.")
        """As a config names it."""
        self.shape: tuple[int, ...] = tuple(space.shape or ())
        self.dtype = np.dtype(space.dtype)
        self.categories = categories_of(space)

    @functools.cached_property
    def columns(self) -> tuple[Array, Array]:
        """For each column of a discrete leaf's one-hot form: its entry, and the value it marks."""
        assert self.categories
        start, sizes = self.categories
        entry = np.repeat(np.arange(len(sizes)), sizes)
        return entry, np.arange(len(entry)) + (start + sizes - sizes.cumsum())[entry]

    def read(self, observations: Sequence[Any]) -> Array:
        """`[batch, *shape]`: a checked copy, since environments may reuse their buffers."""
        try:
            for key in self.path:
                observations = [observation[key] for observation in observations]
            return self.checked(np.array(observations))
        except (LookupError, TypeError, ValueError) as error:
            raise EnvError(f"{self.name} does not fit {self.space}: {error!r}") from None

    def checked(self, batch: Array) -> Array:
        try:
            if batch.shape[1:] != self.shape:
                batch = self._reshaped(batch)
            if batch.dtype != self.dtype:
                batch = self._cast(batch)
        except (TypeError, ValueError) as error:
            raise EnvError(f"{self.name} does not fit {self.space}: {error!r}") from None
        self._require_finite(batch)
        if self.categories:
            start, sizes = self.categories
            offsets = batch.reshape(len(batch), -1) - start
            if np.count_nonzero((offsets < 0) | (offsets >= sizes)):
                raise EnvError(f"{self.name} is {batch[0]}, which is outside {self.space}")
        return batch

    def _require_finite(self, batch: Array) -> None:
        if batch.dtype.kind == "f" and np.count_nonzero(np.isfinite(batch)) != batch.size:
            index = np.argwhere(~np.isfinite(batch))[0].tolist()
            raise NonFiniteError(f"{self.name}{index[1:] or ''} is {batch[tuple(index)]}")

    def _cast(self, batch: Array) -> Array:
        self._require_finite(batch)
        cast = batch.astype(self.dtype)
        if self.dtype.kind != "f" and np.count_nonzero(cast != batch):
            raise ValueError(f"{batch[cast != batch][0]} is not a value of {self.dtype}")
        return cast

    def _reshaped(self, batch: Array) -> Array:
        """Forgive axes of length one, such as a bare number for a Box of shape (1,)."""
        if [n for n in batch.shape[1:] if n != 1] != [n for n in self.shape if n != 1]:
            raise ValueError(f"its shape is {batch.shape[1:]}")
        return batch.reshape(len(batch), *self.shape)


def categories_of(space: gs.Space[Any]) -> tuple[Array, Array] | None:
    """For a discrete space, the first value and the number of values of each entry."""
    if isinstance(space, gs.Discrete):
        return np.array([space.start], np.int64), np.array([space.n], np.int64)
    if isinstance(space, gs.MultiDiscrete):
        return space.start.ravel().astype(np.int64), space.nvec.ravel().astype(np.int64)
    return None


def concatenate(batches: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
