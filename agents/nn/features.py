"""Turns observations into the inputs of networks: one vector, and any number of images."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from rollyard.core.errors import InputError
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.observations import Leaf
from rollyard.envs.spaces import Spaces

VECTOR = "vector"
_LONGEST_VECTOR = 100_000
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Features:
    """Reads observations as a `vector` of `size` numbers, and `image_N` for each of `images`."""

    def __init__(self, spaces: Spaces, image_scores: tuple[float, float] | None = None) -> None:
        """To standardise images, give the two standard scores that networks see as 0 and 1."""
        self.spaces = spaces
        self.image_leaves = {f"image_{index}": name for index, name in enumerate(spaces.images)}
        """The name of the leaf that each image is read from."""
        self._flat = [leaf for leaf in spaces.observed if leaf.name not in spaces.images]
        self.standardized_images = {
            key: replace(spaces.images[name], low=image_scores[0], high=image_scores[1])
            for key, name in self.image_leaves.items()
            if image_scores and spaces.images[name].standardized
        }
        self.images = tuple(
            self.standardized_images.get(key, spaces.images[name])
            for key, name in self.image_leaves.items()
        )
        self.size = sum(map(_size, self._flat))
        if self.size > _LONGEST_VECTOR:
            raise InputError(
                f"The observation space {spaces.observation} needs {self.size:,} inputs once its "
                f"discrete entries are one-hot; the limit is {_LONGEST_VECTOR:,}. "
                "Present counts and coordinates as a Box, and name images in env.images."
            )
        self.shapes: dict[str, tuple[int, ...]] = {
            key: image.shape for key, image in zip(self.image_leaves, self.images, strict=True)
        } | ({VECTOR: (self.size,)} if self.size else {})
        """The shape of one row of each of `inputs`."""
        # In float32, a large offset would leave nothing of the variation around it.
        wide = {leaf.name for leaf in spaces.leaves if spaces.version > 1 and _is_wide(leaf)}
        self._types = {
            key: _FLOAT64 if name in wide else _FLOAT32 for key, name in self.image_leaves.items()
        }
        self._types[VECTOR] = _FLOAT64 if wide - set(spaces.images) else _FLOAT32

    @property
    def flat_shapes(self) -> dict[str, tuple[int, ...]]:
        """The leaves that make up the vector, in order. A discrete one has its one-hot shape."""
        return {x.name: (_size(x),) if x.categories else x.shape for x in self._flat}

    def inputs(self, observation: Arrays) -> Arrays:
        """Return a network's inputs: the images, and the vector unless it is empty."""
        inputs = self.pictures(observation)
        return inputs | {VECTOR: self.vector(observation)} if self.size else inputs

    def vector(self, observation: Arrays) -> Array:
        """Return `[batch, size]` of float32: numbers as they are, discrete values one-hot."""
        return self._vector(observation, _FLOAT32)

    def pictures(self, observation: Arrays) -> Arrays:
        """Return `image_N: [batch, height, width, channel]`. Bytes stay bytes, to save memory."""
        pictures = {key: self._picture(observation, key) for key in self.image_leaves}
        return {
            key: batch if batch.dtype == np.uint8 else batch.astype(_FLOAT32, copy=False)
            for key, batch in pictures.items()
        }

    def rows(self, observation: Arrays, key: str) -> Array:
        """Return `VECTOR` or an `image_N` as `[batch, column]`, in a wide enough float type."""
        if key == VECTOR:
            return self._vector(observation, self._types[key])
        batch = self._picture(observation, key)
        return batch.reshape(len(batch), -1).astype(self._types[key], copy=False)

    def column_name(self, key: str, column: int) -> str:
        """Name the entry of the observation that a column of `rows` comes from."""
        if key != VECTOR:
            return self.image_leaves[key]
        for leaf in self._flat:
            if column < _size(leaf):
                break
            column -= _size(leaf)
        index = () if leaf.categories else np.unravel_index(column, leaf.shape)
        return leaf.name + "".join(f"[{i}]" for i in index)

    def float_columns(self) -> Array:
        """Return `[size]`: which columns of the vector come from floats."""
        is_float = [leaf.dtype.kind == "f" for leaf in self._flat]
        return np.repeat(is_float, [_size(leaf) for leaf in self._flat])

    def _vector(self, observation: Arrays, dtype: DTypeLike) -> Array:
        if len(self._flat) == 1:
            return _flat(self._flat[0], observation[self._flat[0].name], dtype)
        parts = [_flat(leaf, observation[leaf.name], dtype) for leaf in self._flat]
        batch = len(observation[self.spaces.leaves[0].name])
        return np.concatenate([np.zeros((batch, 0), dtype), *parts], axis=1)

    def _picture(self, observation: Arrays, key: str) -> Array:
        image = self.spaces.images[name := self.image_leaves[key]]
        return _contiguous(observation[name].transpose(image.axes).reshape(-1, *image.shape))


def _contiguous(images: Array) -> Array:
    """Put each pixel's channels side by side in memory, where convolutions read them fastest."""
    if not isinstance(images, np.ndarray) or images.flags.c_contiguous:
        return images
    result = np.empty(images.shape, images.dtype)
    for channel in range(images.shape[-1]):  # four times as fast as one copy of all
        result[..., channel] = images[..., channel]
    return result


def _is_wide(leaf: Leaf) -> bool:
    return leaf.categories is None and not np.can_cast(leaf.dtype, np.float32)


def _size(leaf: Leaf) -> int:
    return int(leaf.categories[1].sum()) if leaf.categories else math.prod(leaf.shape)


def _flat(leaf: Leaf, batch: Array, dtype: DTypeLike) -> Array:
    rows = batch if len(leaf.shape) == 1 else batch.reshape(len(batch), -1)
    if leaf.categories is None:
        return rows.astype(dtype, copy=False)
    (entry, value), rows = leaf.columns, rows.astype(np.int64)
    is_marked: Array = (rows.take(entry, axis=1) if rows.shape[1] > 1 else rows) == value
    return is_marked.astype(dtype)
