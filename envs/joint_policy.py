"""A policy for several agents, made of a policy for one agent of each type."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollyard.core.errors import InputError
from rollyard.core.protocols import Array, Arrays, BatchPolicy
from rollyard.envs.agents import AGENT
from rollyard.envs.portable.joint_env import ACTING
from rollyard.envs.spaces import Spaces


@dataclass(frozen=True, eq=False)
class AgentType:
    """Agents with equal spaces, which can share a policy. A member is an index into `agents`."""

    joint: Spaces
    agents: Sequence[str]

    @functools.cached_property
    def spaces(self) -> Spaces:
        """Those of one of the agents."""
        return self.joint.of_agents(self.agents)

    @functools.cached_property
    def places(self) -> Array:
        """`[member]`: the index among all agents."""
        assert self.joint.agents
        return np.array([self.joint.agents.names.index(agent) for agent in self.agents])

    @functools.cached_property
    def columns(self) -> Array:
        """`[member, column]`: where an agent's action lies in the joint one."""
        return np.array([np.flatnonzero(self.joint.action_owners == at) for at in self.places])

    def observations(self, joint: Arrays, where: tuple[Array, ...]) -> Arrays:
        """Takes rows from joint observations. `where` indexes their leading axes, then members."""
        axis = len(where) - 1
        rows = {
            name: np.stack([joint[own] for own in names], axis)[where]
            for name, names in self._joint_names.items()
        }
        return rows | {AGENT: where[-1]} if len(self.agents) > 1 else rows

    @functools.cached_property
    def _joint_names(self) -> dict[str, list[str]]:
        """For each leaf of one agent, the name that it has for each member."""
        parts = (leaf.name.partition(".") for leaf in self.spaces.leaves if leaf.name != AGENT)
        return {
            root + dot + rest: [f"{root}.{agent}{dot}{rest}" for agent in self.agents]
            for root, dot, rest in parts
        }


@functools.lru_cache(16)
def agent_types(spaces: Spaces) -> list[AgentType]:
    """The types of the agents that have no fixed player, in the order of their first members."""
    by_spaces: dict[str, list[str]] = {}
    for agent in free_agents(spaces):
        own = spaces.of_agents([agent]).describe()
        key = repr([own[part] for part in ("observation", "action", "action_mask")])
        by_spaces.setdefault(key, []).append(agent)
    return [AgentType(spaces, agents) for agents in by_spaces.values()]


def policy_spaces(spaces: Spaces) -> list[Spaces]:
    """The spaces of each policy that is trained: one agent's, or each type's."""
    return [own.spaces for own in agent_types(spaces)] if spaces.agents else [spaces]


def free_agents(spaces: Spaces) -> list[str]:
    assert spaces.agents
    return [agent for agent in spaces.agents.names if agent not in spaces.agents.fixed]


def type_prefix(index: int) -> str:
    """Starts the names of a type's weights, state and notes."""
    return f"type_{index}."


def of_type(arrays: Arrays, index: int) -> Arrays:
    prefix = type_prefix(index)
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}


class JointPolicy:
    """Gives each type's policy one batch, of its agents that have to act. Other actions are 0.

    Its state holds each policy's state as `[env, member, ...]`.
    """

    def __init__(self, policies: Sequence[tuple[AgentType, BatchPolicy]]) -> None:
        self.policies = policies
        self._spaces = spaces = policies[0][0].joint
        assert spaces.agents
        self._names = spaces.agents.names
        played = [agent for agent_type, _ in policies for agent in agent_type.agents]
        self._unplayed = np.flatnonzero(~spaces.agents.flags(played))
        self.noted = tuple(
            type_prefix(index) + key
            for index, (_, policy) in enumerate(policies)
            for key in getattr(policy, "noted", ())
        )

    def initial_state(self, batch: int) -> Arrays:
        return {
            type_prefix(index) + key: rows.reshape(batch, -1, *rows.shape[1:])
            for index, (agent_type, policy) in enumerate(self.policies)
            for key, rows in policy.initial_state(batch * len(agent_type.agents)).items()
        }

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        acting, spaces, state = observation[ACTING], self._spaces, dict(state)
        self._require_policies(acting)
        dtype = np.float64 if spaces.continuous else np.int64
        action: Array = np.zeros((len(acting), spaces.actions.width), dtype)
        for index, (agent_type, policy) in enumerate(self.policies):
            where = env, member = np.nonzero(acting[:, agent_type.places])
            if not len(env):
                continue
            own = {key: rows[where] for key, rows in of_type(state, index).items()}
            seen = agent_type.observations(observation, where)
            chosen, own = policy.act(seen, own, rng, deterministic)
            action[env[:, None], agent_type.columns[member]] = chosen
            for key, rows in own.items():
                state[type_prefix(index) + key] = changed = state[type_prefix(index) + key].copy()
                changed[where] = rows
        return action, state

    def _require_policies(self, acting: Array) -> None:
        if len(self._unplayed) and (due := acting[:, self._unplayed].any(axis=0)).any():
            agent = self._names[self._unplayed[due][0]]
            raise InputError(
                f"The policy cannot play {agent}, which had a fixed player in its training. Give "
                f"it one here too: env.players.{agent}=PLAYER."
            )
