"""What every agent's config offers, and how an agent is found by its kind."""

import abc
import functools
from importlib.metadata import EntryPoints, entry_points
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from rollyard.core.config import Section

if TYPE_CHECKING:
    from rollyard.core.protocols import Arrays, BatchPolicy, Experience, Trainer
    from rollyard.envs.config import EnvConfig
    from rollyard.envs.spaces import Spaces

ENTRY_POINT_GROUP = "rollyard.agents"


class Workers(NamedTuple):
    """What the train step's `resources` give an agent that starts processes of its own."""

    env_runners: int
    learners: int
    gpus: int


class Normalization(NamedTuple):
    """What an agent scales by the statistics of what it has seen."""

    observations: bool
    rewards: bool


class AgentConfig(Section, abc.ABC):
    """An agent's settings, and the door to the agent. Its module must not import Keras."""

    kind: str
    """Which agent: `ppo`, `dreamer`, `tia`, `inverse`, `mlsh` or `rllib`."""

    @abc.abstractmethod
    def trainer(
        self, spaces: "Spaces", experience: "Experience", seed: int, steps: int
    ) -> "Trainer":
        """A new trainer. `steps` is the run's length, which schedules span."""

    @abc.abstractmethod
    def policy(self, spaces: "Spaces", weights: "Arrays") -> "BatchPolicy":
        """The policy of a trainer that had these weights."""

    @abc.abstractmethod
    def steps_per_update(self) -> int:
        """How many steps each environment takes before the agent first learns."""

    def own_experience(
        self, env: "EnvConfig", spaces: "Spaces", step: int, workers: Workers
    ) -> "Experience | None":
        """Of an agent that steps the environments itself: a tally, for its trainer to keep."""
        return None

    def actor_mode(self) -> Literal["synchronous", "asynchronous"] | None:
        """How it can learn from actors, which play its `explorer`. The second allows the first."""
        return None

    def explorer(self, spaces: "Spaces", weights: "Arrays", step: int) -> "BatchPolicy":
        """The policy that a trainer with these weights collects with, at that step of the run."""
        return self.policy(spaces, weights)

    def uses_ray(self) -> bool:
        """Whether it takes `env_runners` and `learners`."""
        return False

    def normalization(self, spaces: "Spaces") -> Normalization | None:
        """For `check` to list. None leaves it unsaid."""
        return None

    def check(self, spaces: "Spaces", env_count: int) -> None:
        """Raise InputError if these settings cannot work with that environment."""

    def check_machine(self, spaces: "Spaces") -> None:
        """Raise InputError if this machine could not train with these settings."""

    def why_not_on(self, ranks: int) -> str | None:
        """Why so many ranks, two or more, cannot share the training, if they cannot."""
        return f"{self.kind} trains in one process, and cannot use {ranks} ranks. Remove the key."

    def subpolicies(self) -> int:
        """How many there are. With any, the agent's policy is a `MetaPolicy`."""
        return 0

    def preload(self) -> None:
        """Import what training needs, at a moment when there is time for it."""

    def schedules(self, fraction: float) -> dict[str, float]:
        """The values that change as the run goes on, once `fraction` of it is done."""
        return {}

    def misfits(self, source: Self) -> list[str]:
        """The keys that keep this agent from starting warm from the weights of `source`."""
        return []

    def why_inexact(self) -> str | None:
        """Why training on this machine is not repeatable bit for bit, if it is not."""
        return None


@functools.cache
def _registered() -> EntryPoints:
    return entry_points(group=ENTRY_POINT_GROUP)


def agent_kinds() -> list[str]:
    return sorted(_registered().names)


def agent_config_class(kind: str) -> type[AgentConfig]:
    found: type[AgentConfig] = _registered()[kind].load()
    return found
