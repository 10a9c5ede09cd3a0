"""A bounded replay of rows, from which sequences are drawn.

A row holds an observation with the action and reward that led to it; an episode's `first` row has
zeros for those. Rows are numbered as they arrive, from whichever environment, and each names the
`previous` one of its own. So no row ever changes, and a store can keep them in write-once chunks.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from rollyard.core.protocols import Array, Arrays, Segment, State

Layout = Mapping[str, tuple[tuple[int, ...], np.dtype[np.generic]]]
"""By name, the shape and type of one row's entry."""


def with_bookkeeping(layout: Layout) -> Layout:
    scalars = {"reward": np.float32, "first": bool, "terminated": bool, "previous": np.int64}
    return {**layout, **{name: ((), np.dtype(kind)) for name, kind in scalars.items()}}


def row_bytes(layout: Layout) -> int:
    return sum(
        math.prod(shape) * kind.itemsize for shape, kind in with_bookkeeping(layout).values()
    )


class Replay:
    def __init__(self, layout: Layout, capacity: int) -> None:
        """`layout` describes the observation's leaves and `action`."""
        self._capacity = capacity
        # The system gives these pages memory only as they are written.
        self._ring = {
            name: np.zeros((capacity, *shape), kind)
            for name, (shape, kind) in with_bookkeeping(layout).items()
        }
        self._count = 0
        self._last: Array | None = None  # the newest row of each environment

    @property
    def span(self) -> range:
        """The numbers of the rows that are held."""
        return range(max(0, self._count - self._capacity), self._count)

    def add_episode(self, rows: Arrays) -> None:
        """A whole episode, `[row, ...]`, before any segment."""
        numbers = self._count + np.arange(len(rows["reward"]))
        self._append({**rows, "first": numbers == numbers[0], "previous": numbers - 1})

    def add_segment(self, segment: Segment) -> None:
        lanes = segment.get("lanes", np.arange(segment["first"].shape[1]))
        known = np.zeros(0, np.int64) if self._last is None else self._last
        self._last = np.append(
            known, np.full(max(0, lanes.max() + 1 - len(known)), self._count - 1)
        )
        for time, starts in enumerate(segment["first"]):
            if starts.any():
                seen = {name: leaf[time, starts] for name, leaf in segment["observation"].items()}
                self._append_for(lanes[starts], {**seen, "first": starts[starts]})
            seen = {name: leaf[time] for name, leaf in segment["next_observation"].items()}
            outcome = {"reward": segment["reward"][time], "terminated": segment["terminated"][time]}
            self._append_for(lanes, {**seen, **outcome, "action": segment["action"][time]})

    def sample(self, rng: np.random.Generator, batch: int, length: int) -> Arrays:
        """`[time, batch, ...]`, followed backwards from random rows, across episodes.

        Where the row before is no longer held, the sequence goes on from another random row, and
        `first` marks the cut.
        """
        span = self.span
        numbers = rng.integers(span.start, span.stop, (length, batch))
        cut = np.zeros((length, batch), bool)
        for time in range(length - 1, 0, -1):
            previous = self._ring["previous"][numbers[time] % self._capacity]
            cut[time] = previous < span.start
            numbers[time - 1] = np.where(cut[time], numbers[time - 1], previous)
        rows = {name: ring[numbers % self._capacity] for name, ring in self._ring.items()}
        del rows["previous"]
        return rows | {"first": rows["first"] | cut}

    def pieces(self, rows: range, most_bytes: int) -> Iterator[tuple[range, Arrays]]:
        size = max(1, most_bytes // sum(ring[0].nbytes for ring in self._ring.values()))
        for start in range(rows.start, rows.stop, size):
            piece = range(start, min(start + size, rows.stop))
            places = np.arange(piece.start, piece.stop) % self._capacity
            yield piece, {name: ring[places] for name, ring in self._ring.items()}

    def restore(self, rows: range, arrays: Arrays) -> None:
        """Put a piece back, in any order, after `load`."""
        numbers = np.arange(rows.start, rows.stop)
        held = numbers >= self.span.start
        for name, ring in self._ring.items():
            ring[numbers[held] % self._capacity] = arrays[name][held]

    def state(self) -> State:
        """Without the rows."""
        return {"count": self._count, "last": self._last}

    def load(self, state: State) -> None:
        self._count, self._last = state["count"], state["last"]

    def _append_for(self, lanes: Array, rows: Arrays) -> None:
        assert self._last is not None
        previous, start = self._last[lanes], self._count
        self._append({**rows, "previous": previous})
        self._last[lanes] = np.arange(start, self._count)

    def _append(self, rows: Arrays) -> None:
        """What `rows` lacks is zero."""
        count = len(rows["previous"])
        places = (self._count + np.arange(count))[-self._capacity :] % self._capacity
        for name, ring in self._ring.items():
            ring[places] = rows[name][-self._capacity :] if name in rows else 0
        self._count += count
