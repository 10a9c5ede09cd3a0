"""`VecEnv`, through which every environment is reset, stepped, saved and restored."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from rollyard.core.protocols import Array, Arrays, GoalOutcomes, Outcome, State
from rollyard.envs.config import EnvConfig
from rollyard.envs.portable.file_accesses import Accesses
from rollyard.envs.portable.runner import Call
from rollyard.envs.spaces import Spaces

Indices: TypeAlias = Sequence[int] | None
"""The environments that a call is for, or None for all. Arguments and results have a row each."""


class Steps(NamedTuple):
    """One step of several environments. Every array is `[env, ...]`, and may be read-only."""

    observation: Arrays
    """Where an episode has ended, this is its true last observation."""
    reward: Array
    terminated: Array
    truncated: Array
    frames: Array
    """The frames that the step took: `env.action_repeat`, or fewer at an episode's end."""
    ended: list[int]
    """The rows that are terminated or truncated."""


class BaseVecEnv(Protocol):
    """Several copies of one environment, stepped as a batch: a `VecEnv`, or a `BatchedVecEnv`.

    Observations are checked against the spaces, and an error names where it came from.
    """

    config: EnvConfig
    num_envs: int

    @property
    def spaces(self) -> Spaces:
        """The spaces of one environment."""

    @property
    def restarts(self) -> int:
        """How often a subprocess has crashed and was restarted. Each raised a `CrashError`."""

    def require_spaces(self, expected: Spaces, whose: str) -> None:
        """Raises InputError unless every environment has the spaces that `whose` was made for."""

    def accesses(self) -> Accesses:
        """The files and libraries that the environments have used."""

    def close(self) -> None: ...


class VecEnv(BaseVecEnv, Protocol):
    """Environments that are each reset with a seed of their own, and never by themselves.

    Callers reset an environment that they have left out of a `step` before they step it again.
    """

    def time_limit(self) -> int | None:
        """The frames after which a wrapper is certain to end an episode, if there is one."""

    def reset(self, seeds: Sequence[int], indices: Indices = None) -> Arrays:
        """Starts episodes, and returns their first observations."""

    def step(self, actions: Array, indices: Indices = None) -> Steps:
        """Takes actions `[env, ...]` of the environment's own space."""

    def step_one(self, action: Array, index: int) -> tuple[Arrays, float, bool, bool, int]:
        """`step` for one environment, with plain values for the reward, the ends and the frames."""

    def outcomes(self, indices: Indices = None) -> list[Outcome]:
        """The return, length and metrics of each episode since its reset."""

    def take_lost_lives(self) -> list[bool]:
        """Whether `env.lives` has fallen in each episode, since its reset or the last call."""

    def goal_outcomes(self, achieved: Array, desired: Array) -> GoalOutcomes:
        """Asks the first environment's `compute_reward` and `compute_terminated`, for each row."""

    def call(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        """Calls a method of every environment, or of its outermost wrapper that has one."""

    def repeat_calls(self, calls: Sequence[Call], states: Sequence[State]) -> None:
        """Makes earlier calls again in new environments, before those are brought to `states`.

        A call from the middle of an episode waits for that step of the episode's replay.
        """

    def make_due_calls(self) -> None:
        """Makes the calls that are still waiting, once the replays are over."""

    def set_tasks(self, tasks: Sequence[int | None], indices: Indices = None) -> None:
        """Chooses the task of later episodes. None leaves the choice to the environment."""

    def renew(self, indices: Indices = None) -> None:
        """Makes the next episode independent of earlier ones, unless `env.restore` is `reset`."""

    def state(self, indices: Indices = None) -> list[State]:
        """What a checkpoint holds of each environment, with its `get_state` if it has one."""

    def restore(self, states: Sequence[State], indices: Indices = None) -> list[bool]:
        """Brings episodes back through `set_state`. Gives False where only a replay can."""

    def changed_attributes(self, indices: Indices = None) -> list[dict[str, int]]:
        """Checksums of the attributes that have changed since the build, if no state holds them."""

    def outdated_files(self) -> list[str]:
        """The files that have changed since an earlier build in the same process read them."""

    def can_render(self) -> bool:
        """Whether the first environment draws pictures. Finding out may reset it."""

    def render(self) -> tuple[Array | None, float]:
        """The first environment's picture, if it draws one, and the pictures in a second."""
