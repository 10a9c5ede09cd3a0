"""The interfaces between the steps, the agents and the sources of experience."""

from collections.abc import Callable, Iterator, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    NamedTuple,
    NotRequired,
    Protocol,
    TypeAlias,
    TypedDict,
    runtime_checkable,
)

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from rollyard.core.communicator import Communicator

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]

State: TypeAlias = dict[str, Any]
"""Arrays, numbers and text, nested in dicts, lists and tuples: what a checkpoint can hold."""

Pause: TypeAlias = Callable[[], bool]
"""Asked before every environment step; true means stop here, ready to go on later."""


class Outcome(TypedDict):
    """The return, length and metrics of one episode."""

    seed: int
    reward: float
    frames: int
    metrics: dict[str, float]


class Episode(TypedDict):
    """One played episode.

    `steps` holds every observation leaf `[time + 1, ...]`, and `action` (in the environment's
    own space), `reward`, `terminated`, `truncated` and a policy's notes `[time, ...]`. In a
    family of tasks, it also names the `task`.
    """

    outcome: Outcome
    capped: bool
    steps: NotRequired[Arrays]
    crashed: NotRequired[int]
    """The seed of an episode that kept crashing the simulator, and has no result. The other keys
    are then empty, or those of an episode that took its place. No score counts them."""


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
    notes: NotRequired[Arrays]
    """The entries of the policy's state that `TakesNotes` names."""
    env_indices: NotRequired[Array]
    """The environments' indices, if these are not all of them, as from an asynchronous actor."""


class GoalOutcomes(NamedTuple):
    """What steps would have led to with certain goals, `[row]`."""

    reward: Array
    terminated: Array | None
    """None if the environment has no `compute_terminated`."""


ComputeOutcomes: TypeAlias = Callable[[Array, Array], GoalOutcomes]
"""From achieved goals and desired goals, `[row, ...]`."""


class BatchPolicy(Protocol):
    def initial_state(self, batch: int) -> Arrays:
        """What the policy remembers at an episode's start, `[batch, ...]`."""

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        """Actions `[batch, part]`, as `envs.actions` defines them, and the next state."""


class Unbatched(Protocol):
    @property
    def is_unbatched(self) -> bool:
        """Whether the policy takes only batches of one observation."""


class OnPolicy(Protocol):
    @property
    def is_on_policy(self) -> bool:
        """Whether a segment may hold only this policy's steps, even if others must be dropped."""


class TakesNotes(Protocol):
    @property
    def noted(self) -> tuple[str, ...]:
        """The entries of the policy's state that are recorded with each action."""


class Estimates(BatchPolicy, Protocol):
    """A policy that can show what it acts on. Both methods take the state before the step."""

    def probabilities(self, observation: Arrays, state: Arrays) -> Array:
        """The chance of each option of the action's discrete parts, `[batch, part, option]`."""

    def values(self, observation: Arrays, state: Arrays) -> Array:
        """The expected discounted return, `[batch]`, in the units of the environment's reward."""


@runtime_checkable
class MultiTaskPolicy(BatchPolicy, Protocol):
    """A policy that acts differently in each task of a family."""

    @property
    def tasks(self) -> list[int]:
        """The tasks that it has been adapted to."""

    def for_task(self, task: int) -> BatchPolicy: ...


class Experience(Protocol):
    """The source of a trainer's data. With MPI, each rank has a share of the environments."""

    @property
    def communicator(self) -> "Communicator": ...

    @property
    def count(self) -> int:
        """The number of environments, over all ranks."""

    def assign(self, tasks: Sequence[int]) -> None:
        """Give each of this rank's environments a task. One that gets another starts anew."""

    def collect(self, policy: BatchPolicy, length: int, pause: Pause) -> Segment | None:
        """The next `length` steps, or None if paused; the next call then carries on."""

    @property
    def step(self) -> int:
        """The run's global step: simulator frames so far, prefill included."""

    @property
    def frames_per_step(self) -> int:
        """The most frames that one step of all the environments takes."""


class ExperienceSource(Protocol):
    """The part of an `Experience` that the training loop reads, saves and restores."""

    goal: tuple[float, float]
    """The step, and the count of episodes, at which training would pause."""
    step: int
    episodes: int

    @property
    def observation(self) -> Arrays:
        """The newest observation of each environment, `[env, ...]`."""

    def take_outcomes(self) -> list[Outcome]:
        """The episodes that have ended since the last call."""

    def state(self) -> State: ...

    def load(self, state: State, on_step: Callable[[], None]) -> set[str]:
        """Returns why episodes had to start anew, if any had to."""


class Trainer(Protocol):
    def advance(self, pause: Pause) -> dict[str, float] | None:
        """Collect and learn once. Returns the update's metrics, or None if paused before it."""

    def policy(self) -> BatchPolicy: ...

    def weights(self) -> Arrays:
        """All that a policy or a warm start needs: networks and normalisers."""

    def state(self) -> State:
        """The rest of the training state."""

    def load(self, weights: Arrays, state: State | None) -> None:
        """Resume from a checkpoint or, without its state, start warm."""

    def prefill(self, episode: Arrays) -> None:
        """Take in the steps of one episode of the prefill, before training starts."""


@runtime_checkable
class TakesDemonstrations(Protocol):
    """A trainer that is given demonstrations apart from the random episodes of its `prefill`.

    An episode of either kind has the entry `capped` if `prefill.steps` has cut it short.
    """

    @property
    def keeps_demonstrations(self) -> bool:
        """Whether it is given them again on a resume, so that no checkpoint has to hold them."""

    def add_demonstration(self, episode: Arrays) -> None: ...

    def imitate(self, on_update: Callable[[], None]) -> None:
        """Called once in a run: after the whole prefill, and before the first `advance`."""


@runtime_checkable
class PausesInBursts(Protocol):
    """A trainer that also asks `pause` between updates, so a checkpoint needs no new step."""

    @property
    def burst_updates(self) -> int:
        """The updates that `advance` has made and not yet reported."""


class RelabelsGoals(Protocol):
    """The trainer of an agent that `UsesGoals`."""

    compute_outcomes: ComputeOutcomes
    """It is set before training starts."""


class Rows(Protocol):
    """A replay buffer as the store sees it: numbered rows that never change."""

    @property
    def span(self) -> range:
        """The numbers of the rows that are held."""

    def pieces(self, rows: range, most_bytes: int) -> Iterator[tuple[range, Arrays]]: ...

    def restore(self, rows: range, arrays: Arrays) -> None:
        """Put a piece back, after the trainer's `load`."""


@runtime_checkable
class KeepsReplay(Protocol):
    """A trainer whose replay buffer is stored in chunks, and not in every checkpoint."""

    @property
    def replay(self) -> Rows: ...


@runtime_checkable
class Illustrates(Protocol):
    def pictures(self) -> Arrays:
        """By name, RGB bytes `[height, width, 3]`. Drawing them does not affect learning."""
