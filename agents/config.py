"""The base of every agent's config, and the lookup of an agent by its entry point."""

import abc
import functools
import threading
from importlib.metadata import EntryPoints, entry_points
from typing import TYPE_CHECKING, Self

from rollyard.core.config import Section

if TYPE_CHECKING:
    from rollyard.core.protocols import Arrays, BatchPolicy, Experience, Trainer
    from rollyard.envs.spaces import Spaces

ENTRY_POINT_GROUP = "rollyard.agents"
_loading = (
    threading.RLock()
)  # pydantic parses docstrings, and Python 3.11's parser is for one thread


class AgentConfig(Section, abc.ABC):
    """An agent's settings, which make its trainer and policy. Its module must not import Keras."""

    kind: str
    """Which agent: `ppo`, `sac`, `dqn`, `dreamer`, `tia`, `inverse`, `mlsh` or `rllib`."""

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

    def check(self, spaces: "Spaces", env_count: int) -> None:
        """Raise InputError if these settings cannot work with that environment."""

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
    with _loading:
        found: type[AgentConfig] = _registered()[kind].load()
    return found
