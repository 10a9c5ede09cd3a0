"""Observations as flat dicts with an array for each leaf of the space, and which are images."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces as gs

from rollyard.core.errors import EnvError, InputError, NonFiniteError, suggest
from rollyard.core.protocols import Array, Arrays


class Leaf:
    """A space that holds no further spaces, with its path through Dicts and Tuples."""

    def __init__(
        self, path: tuple[str | int, ...], space: gs.Space[Any], root: str = "observation"
    ) -> None:
        self.path = path
        self.space = space
        self.name = ".".join([root, *map(str, path)])
        self.key = self.name.removeprefix(f"{root}.")
        """The name by which a config refers to the leaf."""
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
        except (LookupError, RuntimeError, TypeError, ValueError) as error:  # as from a tensor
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
        """Adds or drops axes of length one, as for a bare number for a Box of shape (1,)."""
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


def as_rows(arrays: Arrays) -> Arrays:
    """Reshapes `[time, env, ...]` to `[row, ...]`."""
    return {name: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for name, x in arrays.items()}


_SMALLEST_SIDE = 8
_LONGEST_GRID_SIDE = 31


@dataclass(frozen=True)
class Image:
    """How a leaf that is an image is laid out and scaled."""

    shape: tuple[int, int, int]
    """Height, width, channels."""
    axes: tuple[int, ...]
    """The order that brings a batch of the leaf to `[batch, height, width, ...]`."""
    low: float
    high: float
    """The values that networks see as 0 and 1."""
    standardized: bool = False
    """Whether an agent that standardises observations does so for this image. Never for bytes."""


def images_of(
    leaves: Sequence[Leaf], named: Sequence[str] | None, standardized: bool
) -> dict[str, Image]:
    """The images by leaf name: the leaves that `env.images` names, or else those that look so."""
    if named is None:
        chosen = [leaf for leaf in leaves if _looks_like_an_image(leaf)]
    else:
        asked = [_named_leaf(leaves, key) for key in named]
        chosen = [leaf for leaf in leaves if leaf in asked]
    return {leaf.name: _image(leaf, standardized) for leaf in chosen}


def _named_leaf(leaves: Sequence[Leaf], key: str) -> Leaf:
    by_key = {leaf.name: leaf for leaf in leaves} | {leaf.key: leaf for leaf in leaves}
    if not (leaf := by_key.get(key)):
        keys = [leaf.key for leaf in leaves]
        hint = suggest(key, keys) or f"Its entries are {', '.join(keys)}."
        raise InputError(f"env.images: the observation has no entry {key}. {hint}")
    if leaf.categories or len(leaf.shape) not in (2, 3, 4) or 0 in leaf.shape:
        raise InputError(
            f"env.images: {key} is {leaf.space}, which cannot be an image. That takes a Box "
            "of the shape [H, W], [H, W, C], [C, H, W] or [frames, H, W, C]."
        )
    return leaf


def _looks_like_an_image(leaf: Leaf) -> bool:
    """An image is bounded and not too small: grey bytes, channels last or first, or frames."""
    is_grey = len(leaf.shape) == 2 and leaf.dtype == np.uint8
    if not (is_grey or len(leaf.shape) in (3, 4)) or not _bounds(leaf):
        return False
    return min(leaf.shape[axis] for axis in _axes(leaf.shape)[:2]) >= _SMALLEST_SIDE


def may_be_a_grid(leaf: Leaf, image: Image) -> bool:
    """Whether a guessed image is small enough to flatten, and would be scaled by bounds alone."""
    is_byte = leaf.dtype.kind in "iu" and leaf.dtype.itemsize == 1
    return is_byte and max(image.shape[:2]) <= _LONGEST_GRID_SIDE


def holds_codes(image: Image, batch: Array) -> bool:
    """Whether the values use a sliver of the bounds, as MiniGrid's 0 to 10 do of its 0 to 255.

    As pixels they would be all but black. One plain colour, as before a first frame, shows nothing.
    """
    low, high = int(batch.min()), int(batch.max())
    return low < high and max(-low, high) <= (image.high - image.low) / 8


def _image(leaf: Leaf, standardized: bool) -> Image:
    axes, bounds = _axes(leaf.shape), _bounds(leaf)
    height, width, *channels = (leaf.shape[axis] for axis in axes)
    shape, order = (height, width, math.prod(channels)), (0, *(axis + 1 for axis in axes))
    return Image(shape, order, *(bounds or (0.0, 1.0)), standardized and leaf.dtype.itemsize > 1)


def _axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) == 3:
        channels_first = shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2])
        return (1, 2, 0) if channels_first else (0, 1, 2)
    return (0, 1) if len(shape) == 2 else (1, 2, 0, 3)


def _bounds(leaf: Leaf) -> tuple[float, float] | None:
    if not isinstance(leaf.space, gs.Box) or 0 in leaf.shape:
        return None
    low, high = float(leaf.space.low.min()), float(leaf.space.high.max())
    return (low, high) if 0 < high - low < 1e9 else None
