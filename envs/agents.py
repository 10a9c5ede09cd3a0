"""The agents of a PettingZoo environment, as its `Spaces` describe them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces as gs

from rollyard.core.errors import InputError
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.config import EnvConfig
from rollyard.envs.observations import Leaf
from rollyard.envs.portable import nesting
from rollyard.envs.portable.joint_env import ACTING, REWARD, STATE, TERMINATED, TRUNCATED

AGENT = "agent"
"""The leaf that tells a policy which of the agents that share it is acting."""


@dataclass(frozen=True)
class Agents:
    names: Sequence[str]
    fixed: Sequence[str]
    """Those that `env.players` gives to fixed players."""
    sides: Sequence[Sequence[str]]
    """The others as the two sides of a game, or empty if they are not known to be one."""
    state_size: int
    """The numbers in `state()`, or 0 if it is not used."""

    @functools.cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        """The arrays that a joint observation has beside the agents' observations and masks."""
        count = (len(self.names),)
        flags = gs.Box(0, 1, count, np.bool_)  # type: ignore[arg-type]
        spaces = dict.fromkeys((ACTING, TERMINATED, TRUNCATED), flags)
        spaces[REWARD] = gs.Box(-np.inf, np.inf, count, np.float64)
        if self.state_size:
            spaces[STATE] = gs.Box(-np.inf, np.inf, (self.state_size,))
        return tuple(Leaf((), space, name) for name, space in spaces.items())

    def flags(self, chosen: Sequence[str]) -> Array:
        """Returns `[agent]`, true for the chosen."""
        return np.array([name in chosen for name in self.names])


def shown(observation: Arrays) -> Array:
    """Returns `[..., agent]`: the agents that have to act, or have just ended."""
    found: Array = observation[ACTING] | observation[TERMINATED] | observation[TRUNCATED]
    return found


def require_usable_keys(config: EnvConfig, has_agents: bool) -> None:
    """Refuses the keys of `env` that are only for several agents, or only for one."""
    if not has_agents:
        for key in ("players", "opponents", "sides"):
            if getattr(config, key):
                raise InputError(f"env.{key} is for PettingZoo, and {config.id} has one agent.")
    elif config.lives:
        raise InputError("env.lives is for one agent. Have the environment end an agent's episode.")
    elif config.action_repeat > 1:
        raise InputError(
            "env.action_repeat is for one agent, since others may leave, join or have a turn "
            "meanwhile. Repeat actions with a wrapper of PettingZoo's (env.wrappers)."
        )


def keys_of_each_agent(joint: nesting.Space, keys: Sequence[str]) -> tuple[str, ...]:
    """Turns keys of an agent's observation into the joint one's. An unknown key stays as it is."""
    paths = [path for path, _ in nesting.entries(joint) if path]
    found: list[str] = []
    for key in keys:
        own = [path for path in paths if (nesting.dotted(path[1:]) or "observation") == key]
        found += map(nesting.dotted, own) if own else [key]
    return tuple(found)
