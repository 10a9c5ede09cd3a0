"""Tells from an episode's observations which of their leaves are stacks of the latest frames."""

import math
from typing import NamedTuple

from rollyard.core.protocols import Array
from rollyard.envs.observations import Leaf

_LEAST_BYTES = 1024  # smaller leaves are not worth the time that stacking them again takes
_LONGEST_AXIS = 32


class FrameStack(NamedTuple):
    """A leaf reshaped to `[before, frames, after]` holds its frames in order, the newest last."""

    before: int
    frames: int
    after: int


def possible_stacks(leaf: Leaf) -> list[FrameStack]:
    """The ways to split the first or the last axis into frames, those with most frames first."""
    size = math.prod(leaf.shape)
    if len(leaf.shape) < 2 or size * leaf.dtype.itemsize < _LEAST_BYTES:
        return []
    axes = [(1, leaf.shape[0]), (size // leaf.shape[-1], leaf.shape[-1])]
    return [
        FrameStack(before, frames, size // before // frames)
        for frames in range(_LONGEST_AXIS, 1, -1)
        for before, length in axes
        if length <= _LONGEST_AXIS and length % frames == 0
    ]


def stack_in(leaf: Leaf, episode: Array) -> FrameStack | None:
    """The stack whose frames move up by one at every step of `[time, ...]`, if anything moves."""
    for stack in possible_stacks(leaf) if (episode != episode[0]).any() else ():
        frames = episode.reshape(len(episode), *stack)
        if (frames[1:, :, :-1] == frames[:-1, :, 1:]).all():
            return stack
    return None
