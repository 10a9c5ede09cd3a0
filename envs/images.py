"""Which entries of an observation are images, and how each is laid out and scaled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces as gs

from rollyard.core.errors import InputError, suggest
from rollyard.envs.observations import Leaf

_SMALLEST_SIDE = 8


@dataclass(frozen=True)
class Image:
    shape: tuple[int, int, int]
    """Height, width, channels."""
    axes: tuple[int, ...]
    """The order that brings a batch of the leaf to `[batch, height, width, ...]`."""
    low: float
    high: float
    """The values that networks see as 0 and 1."""
    standardized: bool = False
    """Whether an agent that standardises observations does so here too. Bytes stay as they are."""


def images_of(
    leaves: Sequence[Leaf], named: Sequence[str] | None, standardized: bool
) -> dict[str, Image]:
    """By leaf: those that `env.images` has `named`, or else those that look like images."""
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
    """Grey bytes, channels last or first, or a stack of frames; bounded, and not too small."""
    is_grey = len(leaf.shape) == 2 and leaf.dtype == np.uint8
    if not (is_grey or len(leaf.shape) in (3, 4)) or not _bounds(leaf):
        return False
    return min(leaf.shape[axis] for axis in _axes(leaf.shape)[:2]) >= _SMALLEST_SIDE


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
