"""A replay that stores each frame of a frame stack once.

A row holds only a stack's newest frame, and a code that says where the older ones are. They are
usually in the rows before it, or are padding at an episode's start. Any others are kept beside
the ring, so every observation comes back exactly as it was.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from rollyard.agents.replay.buffer import Layout, Replay, row_layout
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.frame_stacks import FrameStack
from rollyard.envs.spaces import Spaces

_IN_EARLIER_ROWS, _REPEATED, _ZEROS, _KEPT_APART = range(4)


def stacked_layout(spaces: Spaces) -> Layout:
    """Return the layout of a `StackedReplay`'s rows."""
    layout = row_layout(spaces)
    for name, stack in spaces.frame_stacks.items():
        layout[name] = (stack.before, stack.after), layout[name][1]
        layout[_codes(name)] = (), np.dtype(np.uint8)
    return layout


class StackedReplay(Replay):
    """It serves transitions, and not `sample`."""

    def __init__(self, spaces: Spaces, capacity: int) -> None:
        super().__init__(stacked_layout(spaces), capacity)
        self.observed = tuple(leaf.name for leaf in spaces.leaves)
        self._stacks: Mapping[str, FrameStack] = spaces.frame_stacks
        self._shapes = {leaf.name: leaf.shape for leaf in spaces.leaves}
        self._apart: dict[str, dict[int, Array]] = {name: {} for name in self._stacks}  # by place

    def take(self, name: str, numbers: Array) -> Array:
        if name not in self._stacks:
            return self._stored(name, numbers)
        return self._stacked(name, numbers).reshape(len(numbers), *self._shapes[name])

    def pieces(self, rows: range, most_bytes: int) -> Iterator[tuple[range, Arrays]]:
        for piece, arrays in super().pieces(rows, most_bytes):
            for name, apart in self._apart.items():
                if len(kept := np.flatnonzero(arrays[_codes(name)] == _KEPT_APART)):
                    places = (piece.start + kept) % self._capacity
                    arrays[_older(name)] = np.array([apart[place] for place in places.tolist()])
            yield piece, arrays

    def restore(self, rows: range, arrays: Arrays) -> None:
        super().restore(rows, arrays)
        for name, apart in self._apart.items():
            kept = rows.start + np.flatnonzero(arrays[_codes(name)] == _KEPT_APART)
            for number, older in zip(kept.tolist(), arrays.get(_older(name), ()), strict=True):
                if number >= self.span.start:
                    apart[number % self._capacity] = older.copy()

    def _can_start(self, numbers: Array) -> Array:
        can_start = super()._can_start(numbers)
        for name in self._stacks:
            can_start &= self._is_whole(name, numbers)
        return can_start

    def _is_whole(self, name: str, numbers: Array) -> Array:
        """Whether no frame of these rows' stacks has been overwritten."""
        for _ in range(self._stacks[name].frames - 1):
            goes_back = self.take(_codes(name), numbers) == _IN_EARLIER_ROWS
            goes_back &= numbers >= self.span.start
            numbers = np.where(goes_back, self.take("previous", numbers), numbers)
        is_whole: Array = numbers >= self.span.start
        return is_whole

    def _stacked(self, name: str, numbers: Array) -> Array:
        """Return `[row, before, frames, after]`."""
        stack = self._stacks[name]
        frames = np.zeros((len(numbers), *stack), self._ring[name].dtype)
        live = np.arange(len(numbers))
        for slot in reversed(range(stack.frames)):
            frames[live, :, slot] = self._stored(name, numbers)
            codes = self.take(_codes(name), numbers)
            padded = live[codes == _REPEATED]
            frames[padded, :, :slot] = frames[padded, :, slot : slot + 1]
            for index in np.flatnonzero(codes == _KEPT_APART):
                older = self._apart[name][numbers[index] % self._capacity]
                frames[live[index], :, :slot] = older[:, stack.frames - 1 - slot :]
            goes_back = codes == _IN_EARLIER_ROWS
            live, numbers = live[goes_back], self.take("previous", numbers[goes_back])
        return frames

    def _append(self, rows: Arrays) -> None:
        count = len(rows["previous"])
        places = ((self._count + np.arange(count)) % self._capacity).tolist()
        for name, stack in self._stacks.items():
            frames = rows[name].reshape(count, *stack)
            codes = self._codes_for(name, frames, rows)
            rows = rows | {name: frames[:, :, -1], _codes(name): codes}
            for place, code, own in zip(places, codes, frames, strict=True):
                self._apart[name].pop(place, None)
                if code == _KEPT_APART:
                    self._apart[name][place] = own[:, :-1].copy()
        super()._append(rows)

    def _codes_for(self, name: str, frames: Array, rows: Arrays) -> Array:
        """Compare the older frames of new rows with what the replay could tell of them."""
        previous, older = rows["previous"], frames[:, :, :-1]
        is_new = ~rows["first"] & (previous >= self._count)
        is_held = ~rows["first"] & ~is_new & self._is_whole(name, previous)
        before = np.zeros_like(frames)
        before[is_new] = frames[previous[is_new] - self._count]
        before[is_held] = self._stacked(name, previous[is_held])
        follows, repeats, is_blank = (
            (older == other).all(axis=(1, 2, 3))
            for other in (before[:, :, 1:], frames[:, :, -1:], 0)
        )
        cases = [repeats, is_blank, follows & (is_new | is_held)]
        return np.select(cases, [_REPEATED, _ZEROS, _IN_EARLIER_ROWS], _KEPT_APART)


def _codes(name: str) -> str:
    return f"codes.{name}"


def _older(name: str) -> str:
    return f"older.{name}"
