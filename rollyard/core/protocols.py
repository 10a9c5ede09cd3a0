"""How steps, agents and sources of experience speak to each other."""

from collections.abc import Callable, Iterator
from typing import Any, NotRequired, Protocol, TypeAlias, TypedDict, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]

State: TypeAlias = dict[str, Any]
"""Arrays, numbers and text, nested in dicts, lists and tuples: what a checkpoint can hold."""

Pause: TypeAlias = Callable[[], bool]
"""Asked before every environment step; true means stop here, ready to go on later."""


class Outcome(TypedDict):
    """How one episode went."""

    seed: int
    reward: float
    frames: int
    metrics: dict[str, float]


class Episode(TypedDict):
    """One played episode.

    `steps` holds every observation leaf `[time + 1, ...]`, and `action` (in the environment's
    own space), `reward`, `terminated` and `truncated` `[time, ...]`.
    """

    outcome: Outcome
    capped: bool
    steps: NotRequired[Arrays]


class Segment(TypedDict):
    """Consecutive steps of several environments; every array is `[time, env, ...]`.

    Where an episode ends, `next_observation` is its true last observation, and the following
    row has `first` set. No row stands for a reset.
    """

    observation: Arrays
    next_observation: Arrays
    action: Array
    reward: Array
    first: Array
    terminated: Array


class Policy(Protocol):
    def initial_state(self, batch: int) -> Arrays:
        """What the policy remembers at an episode's start, `[batch, ...]`."""

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        """Actions `[batch, part]`, as `envs.actions` defines them, and the next state."""


class Experience(Protocol):
    """Where a trainer's data comes from."""

    def collect(self, policy: Policy, length: int, pause: Pause) -> Segment | None:
        """The next `length` steps, or None if paused; the next call then carries on."""

    @property
    def step(self) -> int:
        """The run's global step: simulator frames so far, prefill included."""

    @property
    def frames_per_step(self) -> int:
        """The most frames that one step of all the environments takes."""


class Trainer(Protocol):
    def advance(self, pause: Pause) -> dict[str, float] | None:
        """Collect and learn once. Returns the update's metrics, or None if paused before it."""

    def policy(self) -> Policy: ...

    def weights(self) -> Arrays:
        """All that a policy or a warm start needs: networks and normalisers."""

    def state(self) -> State:
        """The rest of the training state."""

    def load(self, weights: Arrays, state: State | None) -> None:
        """Resume from a checkpoint or, without its state, start warm."""

    def prefill(self, episode: Arrays) -> None:
        """Take in the steps of one random episode, before training starts."""


class Rows(Protocol):
    """Numbered rows that never change, of which the oldest are forgotten."""

    @property
    def span(self) -> range:
        """Those that are held."""

    def pieces(self, rows: range, most_bytes: int) -> Iterator[tuple[range, Arrays]]: ...

    def restore(self, rows: range, arrays: Arrays) -> None:
        """Put a piece back, after the trainer's `load`."""


@runtime_checkable
class KeepsReplay(Protocol):
    """A trainer with more state than each checkpoint could hold."""

    @property
    def replay(self) -> Rows: ...


@runtime_checkable
class Illustrates(Protocol):
    def pictures(self) -> Arrays:
        """By name, RGB bytes `[height, width, 3]`. Drawing them does not affect learning."""
