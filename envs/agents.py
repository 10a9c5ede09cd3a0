"""The agents of a PettingZoo environment, as its `Spaces` describe them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces as gs

from rollyard.core.protocols import Array, Arrays
from rollyard.envs.observations import Leaf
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
