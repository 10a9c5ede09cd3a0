"""A bounded replay buffer, from which sequences and transitions are sampled.

A row holds an observation with the action and reward that led to it; an episode's `first` row has
zeros for those. Rows are numbered as they arrive, from whichever environment, and each names the
`previous` row of its environment. No row ever changes, so a store keeps them in write-once chunks.

A transition is a sequence of two rows, of which the second is not `first`.
"""

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from rollyard.core.errors import InputError
from rollyard.core.libraries import usable_memory
from rollyard.core.protocols import Array, Arrays, Segment, State
from rollyard.envs.spaces import Spaces

Layout = Mapping[str, tuple[tuple[int, ...], np.dtype[np.generic]]]
"""By name, the shape and type of one row's entry."""
_SUSPECT_ATTEMPTS = 100


def row_layout(spaces: Spaces) -> Layout:
    """Return the layout of the observation's leaves and of `action`."""
    dtype = np.dtype(np.float32 if spaces.continuous else np.int32)
    action: Layout = {"action": ((spaces.actions.width,), dtype)}
    return {**{leaf.name: (leaf.shape, leaf.dtype) for leaf in spaces.leaves}, **action}


def episode_rows(spaces: Spaces, episode: Arrays) -> Arrays:
    """Return a stored episode, such as a trainer's `prefill` is given, as rows of a replay."""
    steps = {key: episode[key] for key in ("reward", "terminated")}
    steps["action"] = spaces.actions.from_env(episode["action"])
    shifted = {key: np.concatenate([np.zeros_like(x[:1]), x]) for key, x in steps.items()}
    return {leaf.name: episode[leaf.name] for leaf in spaces.leaves} | shifted


def with_bookkeeping(layout: Layout) -> Layout:
    scalars = {"reward": np.float32, "first": bool, "terminated": bool, "previous": np.int64}
    return {**layout, **{name: ((), np.dtype(kind)) for name, kind in scalars.items()}}


def row_bytes(layout: Layout) -> int:
    entries = with_bookkeeping(layout).values()
    return sum(math.prod(shape) * kind.itemsize for shape, kind in entries)


def require_memory(layout: Layout, capacity: int, key: str) -> None:
    """Raise InputError if a full replay would not fit in this machine's memory."""
    size, memory = row_bytes(layout), usable_memory()
    if capacity * size > 0.9 * memory:
        raise InputError(
            f"{key}: {capacity:,} rows of {size:,} bytes need {capacity * size / 1e9:,.1f} GB, and "
            f"there are {memory / 1e9:,.1f} GB here. Lower it to {memory // size // 2:,}, say, or "
            "use smaller images."
        )


class Replay:
    """A ring buffer of the newest `capacity` rows."""

    def __init__(self, layout: Layout, capacity: int) -> None:
        self._capacity = capacity
        # The system gives these pages memory only as they are written.
        self._ring = {
            name: np.zeros((capacity, *shape), kind)
            for name, (shape, kind) in with_bookkeeping(layout).items()
        }
        # How many rows later each row's episode goes on, or 0. It is not stored, as it changes.
        self._gaps = np.zeros(capacity, np.int32)
        self.observed = tuple(name for name in layout if name != "action")
        """The names of the observation's leaves."""
        self._count = 0
        self._last: Array | None = None  # the newest row of each environment

    @property
    def span(self) -> range:
        """The numbers of the rows that are held."""
        return range(max(0, self._count - self._capacity), self._count)

    def add_episode(self, rows: Arrays) -> None:
        """Add a whole episode, `[row, ...]`. Episodes must be added before any segment."""
        numbers = self._count + np.arange(len(rows["reward"]))
        self._append({**rows, "first": numbers == numbers[0], "previous": numbers - 1})

    def add_segment(self, segment: Segment) -> None:
        """For each time, add a row for every episode that starts, and then one for every step."""
        starts = segment["first"]
        envs = segment.get("env_indices", np.arange(starts.shape[1]))
        known = np.zeros(0, np.int64) if self._last is None else self._last
        self._last = np.append(known, np.full(max(0, envs.max() + 1 - len(known)), self._count - 1))

        has_row = np.stack([starts, np.ones_like(starts)], axis=1).reshape(-1, len(envs))
        numbers = np.where(has_row, self._count - 1 + has_row.cumsum().reshape(has_row.shape), -1)
        newest = np.maximum.accumulate(np.vstack([self._last[envs], numbers]))
        self._last[envs] = newest[-1]
        first = np.nonzero(has_row)[0] % 2 == 0
        rows = {"previous": newest[:-1][has_row], "first": first}
        outcome = {key: segment[key] for key in ("action", "reward", "terminated")}
        for name, steps in (segment["next_observation"] | outcome).items():
            rows[name] = np.zeros((len(first), *steps.shape[2:]), steps.dtype)
            rows[name][~first] = steps.reshape(starts.size, *steps.shape[2:])
        for name, leaf in segment["observation"].items():
            rows[name][first] = leaf[starts]
        self._append(rows)

    def sample(self, rng: np.random.Generator, batch: int, length: int) -> Arrays:
        """Return sequences `[time, batch, ...]` that end at random rows, and may span episodes.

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
        places = numbers % self._capacity
        rows = {name: ring.take(places, axis=0) for name, ring in self._ring.items()}
        del rows["previous"]
        return rows | {"first": rows["first"] | cut}

    def draw_starts(self, rng: np.random.Generator, count: int) -> Array:
        """Return random rows from which a step was taken, each as likely as any other."""
        span = self.span
        numbers, unusable = np.zeros(count, np.int64), np.arange(count)
        for attempt in itertools.count(1):
            numbers[unusable] = drawn = rng.integers(span.start, span.stop or 1, len(unusable))
            if not len(unusable := unusable[~self._can_start(drawn)]):
                break
            if attempt == _SUSPECT_ATTEMPTS and not self._can_start(np.array(span, int)).any():
                raise ValueError("The replay holds no transition.")
        return numbers

    def following(self, numbers: Array) -> Array:
        """Return the next row of each row's episode, or the row itself if there is none yet."""
        later: Array = numbers + self._gaps.take(numbers % self._capacity)
        return later

    def take(self, name: str, numbers: Array) -> Array:
        """Return one entry of these rows."""
        return self._ring[name].take(numbers % self._capacity, axis=0)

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
        self._link(numbers, arrays)

    def state(self) -> State:
        """Return the state without the rows, which `pieces` and `restore` carry."""
        return {"count": self._count, "last": self._last}

    def load(self, state: State) -> None:
        self._count, self._last = state["count"], state["last"]

    def _append(self, rows: Arrays) -> None:
        """Write rows to the ring, with zeros for the entries that they lack."""
        count = len(rows["previous"])
        numbers = self._count + np.arange(count)
        places = numbers[-self._capacity :] % self._capacity
        for name, ring in self._ring.items():
            ring[places] = rows[name][-self._capacity :] if name in rows else 0
        self._count += count
        self._gaps[places] = 0
        self._link(numbers, rows)

    def _link(self, numbers: Array, rows: Arrays) -> None:
        """Note these rows as the ones that follow their `previous`."""
        goes_on = ~rows["first"] & (rows["previous"] >= self.span.start)
        previous = rows["previous"][goes_on]
        self._gaps[previous % self._capacity] = numbers[goes_on] - previous

    def _can_start(self, numbers: Array) -> Array:
        can_start: Array = self.following(numbers) > numbers
        return can_start
