"""A bounded replay buffer, from which sequences and transitions are sampled.

A row holds an observation with the action and reward that led to it; an episode's `first` row has
zeros for those. Rows are numbered as they arrive, from whichever environment, and each names the
`previous` row of its environment. No row ever changes, so a store keeps them in write-once chunks.

A transition is a sequence of two rows, of which the second is not `first`.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from rollyard.core.errors import InputError
from rollyard.core.libraries import usable_memory
from rollyard.core.protocols import Array, Arrays, Segment, State
from rollyard.envs.spaces import Spaces

Layout = dict[str, tuple[tuple[int, ...], np.dtype[np.generic]]]
"""By name, the shape and type of one row's entry."""
USABLE_SHARE = 0.9
"""Of a machine's memory, for rows."""
_SCALARS: Layout = {
    "reward": ((), np.dtype(np.float32)),
    "first": ((), np.dtype(bool)),
    "terminated": ((), np.dtype(bool)),
    "previous": ((), np.dtype(np.int64)),
}
_OUTCOME = ("reward", "terminated")
_BACK = "back"  # twice the distance to a row's `previous`, plus 1 if the row is `first`
_FORWARD = "forward"  # how many rows later its episode goes on, or 0; not stored, as it changes
_SUSPECT_ATTEMPTS = 100


def row_layout(spaces: Spaces) -> Layout:
    """Return the layout of the observation's leaves and of `action`."""
    dtype = np.dtype(np.float32 if spaces.continuous else np.int32)
    action: Layout = {"action": ((spaces.actions.width,), dtype)}
    return {**{leaf.name: (leaf.shape, leaf.dtype) for leaf in spaces.leaves}, **action}


def episode_rows(spaces: Spaces, episode: Arrays) -> Arrays:
    """Return a stored episode, such as a trainer's `prefill` is given, as rows of a replay."""
    steps = {key: episode[key] for key in _OUTCOME}
    steps["action"] = spaces.actions.from_env(episode["action"])
    shifted = {key: np.concatenate([np.zeros_like(x[:1]), x]) for key, x in steps.items()}
    return {leaf.name: episode[leaf.name] for leaf in spaces.leaves} | shifted


def row_bytes(layout: Layout) -> int:
    """Return a row's size in a store. In memory it is a few bytes smaller."""
    return sum(math.prod(shape) * kind.itemsize for shape, kind in (layout | _SCALARS).values())


def require_memory(layout: Layout, capacity: int, key: str) -> None:
    """Raise InputError if a full replay would not fit in this machine's memory."""
    size, memory = row_bytes(layout), usable_memory()
    if capacity * size > USABLE_SHARE * memory:
        raise InputError(
            f"{key}: {capacity:,} rows of {size:,} bytes need {capacity * size / 1e9:,.1f} GB, and "
            f"there are {memory / 1e9:,.1f} GB here. Lower it to {memory // size // 2:,}, say, or "
            "use smaller images."
        )


class Replay:
    """A ring buffer of the newest `capacity` rows."""

    def __init__(self, layout: Layout, capacity: int) -> None:
        self._capacity, self._layout = capacity, layout
        # The system gives these pages memory only as they are written.
        self._ring = {
            name: np.zeros((capacity, *shape), kind) for name, (shape, kind) in layout.items()
        }
        self._ring |= {name: np.zeros(capacity, _SCALARS[name][1]) for name in _OUTCOME}
        # Links are distances, in the smallest type that holds them: mostly a byte.
        self._ring |= {name: np.zeros(capacity, np.uint8) for name in (_BACK, _FORWARD)}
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
            previous = self._stored("previous", numbers[time])
            cut[time] = previous < span.start
            numbers[time - 1] = np.where(cut[time], numbers[time - 1], previous)
        rows = {name: self._stored(name, numbers) for name in (*self._layout, *_OUTCOME, "first")}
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
        later: Array = numbers + self._ring[_FORWARD].take(numbers % self._capacity)
        return later

    def take(self, name: str, numbers: Array) -> Array:
        """Return one entry of these rows."""
        return self._stored(name, numbers)

    def pieces(self, rows: range, most_bytes: int) -> Iterator[tuple[range, Arrays]]:
        size = max(1, most_bytes // row_bytes(self._layout))
        for start in range(rows.start, rows.stop, size):
            piece = range(start, min(start + size, rows.stop))
            numbers = np.arange(piece.start, piece.stop)
            yield piece, {name: self._stored(name, numbers) for name in self._layout | _SCALARS}

    def restore(self, rows: range, arrays: Arrays) -> None:
        """Put a piece back, in any order, after `load`."""
        self._write(np.arange(rows.start, rows.stop), arrays)

    def grow(self, rows: int) -> None:
        """Make room for so many more rows. None may have been overwritten yet."""
        assert self._count <= self._capacity
        self._capacity += rows
        for ring in self._ring.values():  # in place, so that a large one never exists twice
            ring.resize((self._capacity, *ring.shape[1:]), refcheck=False)

    def state(self) -> State:
        """Return the state without the rows, which `pieces` and `restore` carry."""
        return {"count": self._count, "last": self._last}

    def load(self, state: State) -> None:
        self._count, self._last = state["count"], state["last"]

    def _stored(self, name: str, numbers: Array) -> Array:
        """Return one entry of these rows, as a store has it."""
        places = numbers % self._capacity
        if name not in ("first", "previous"):
            return self._ring[name].take(places, axis=0)
        distance, first = np.divmod(self._ring[_BACK].take(places).astype(np.int64), 2)
        entry: Array = first == 1 if name == "first" else numbers - distance
        return entry

    def _append(self, rows: Arrays) -> None:
        numbers = self._count + np.arange(len(rows["previous"]))
        self._count += len(numbers)
        self._ring[_FORWARD][numbers % self._capacity] = 0
        self._write(numbers, rows)

    def _write(self, numbers: Array, rows: Arrays) -> None:
        """Write those of the rows that are in `span`, with zeros for entries that they lack."""
        start, previous = self.span.start, rows["previous"]
        held = slice(numbers.searchsorted(start), None)
        places, distance = numbers[held] % self._capacity, numbers - previous
        for name in (*self._layout, *_OUTCOME):
            self._ring[name][places] = rows[name][held] if name in rows else 0
        self._link(_BACK, places, (2 * distance + rows["first"])[held])
        goes_on = ~rows["first"] & (previous >= start)
        self._link(_FORWARD, previous[goes_on] % self._capacity, distance[goes_on])

    def _link(self, name: str, places: Array, links: Array) -> None:
        kind = np.min_scalar_type(links.max(initial=0))
        if kind.itemsize > self._ring[name].itemsize:
            self._ring[name] = self._ring[name].astype(kind)
        self._ring[name][places] = links

    def _can_start(self, numbers: Array) -> Array:
        can_start: Array = self.following(numbers) > numbers
        return can_start
