"""From observations to what networks read: one vector, and any number of images."""

import math
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces as gs

from rollyard.core.errors import InputError
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.observations import Leaf
from rollyard.envs.spaces import Spaces

_SMALLEST_IMAGE = 8
_LONGEST_VECTOR = 100_000


@dataclass(frozen=True)
class Image:
    shape: tuple[int, int, int]
    """Height, width, channels."""
    axes: tuple[int, ...]
    """The order that brings a batch of the leaf to `[batch, height, width, ...]`."""
    low: float
    high: float
    """The values that networks see as 0 and 1."""


class Features:
    def __init__(self, spaces: Spaces) -> None:
        self._images = {leaf.name: image for leaf in spaces.leaves if (image := _image(leaf))}
        self._flat = [leaf for leaf in spaces.leaves if leaf.name not in self._images]
        self.images = tuple(self._images.values())
        self.size = sum(map(_size, self._flat))
        if self.size > _LONGEST_VECTOR:
            raise InputError(
                f"The observation space {spaces.observation} needs {self.size:,} inputs once its "
                f"discrete entries are one-hot; the limit is {_LONGEST_VECTOR:,}. "
                "Present counts and coordinates as a Box."
            )

    def vector(self, observation: Arrays) -> Array:
        """`[batch, size]` of float32: numbers as they are, discrete values one-hot."""
        parts = [_flat(leaf, observation[leaf.name]) for leaf in self._flat]
        if len(parts) == 1:
            return parts[0]
        batch = len(next(iter(observation.values())))
        return np.concatenate([np.zeros((batch, 0), np.float32), *parts], axis=1)

    def pictures(self, observation: Arrays) -> Arrays:
        """`image_N: [batch, height, width, channel]`. Bytes stay bytes, to save memory."""
        pictures = {}
        for index, (name, image) in enumerate(self._images.items()):
            batch = observation[name].transpose(image.axes).reshape(-1, *image.shape)
            pictures[f"image_{index}"] = batch if batch.dtype == np.uint8 else batch.astype("f4")
        return pictures


def _size(leaf: Leaf) -> int:
    return int(leaf.categories[1].sum()) if leaf.categories else math.prod(leaf.shape)


def _flat(leaf: Leaf, batch: Array) -> Array:
    rows = batch.reshape(len(batch), -1)
    if leaf.categories is None:
        return rows.astype(np.float32, copy=False)
    (entry, value), rows = leaf.columns, rows.astype(np.int64)
    is_marked: Array = (rows.take(entry, axis=1) if rows.shape[1] > 1 else rows) == value
    return is_marked.astype(np.float32)


def _image(leaf: Leaf) -> Image | None:
    """Grey bytes, channels last or first, or a stack of frames; at least 8 pixels a side."""
    space, shape = leaf.space, leaf.shape
    if not isinstance(space, gs.Box):
        return None
    axes: tuple[int, ...]
    if len(shape) == 2 and leaf.dtype == np.uint8:
        axes = (0, 1)
    elif len(shape) == 3:
        channels_first = shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2])
        axes = (1, 2, 0) if channels_first else (0, 1, 2)
    elif len(shape) == 4:
        axes = (1, 2, 0, 3)
    else:
        return None
    height, width, *channels = (shape[axis] for axis in axes)
    low, high = float(space.low.min()), float(space.high.max())
    # Without bounds there is no scale; such values are left to the vector's normaliser.
    if min(height, width) < _SMALLEST_IMAGE or not 0 < high - low < 1e9:
        return None
    return Image((height, width, math.prod(channels)), (0, *(a + 1 for a in axes)), low, high)
