"""PettingZoo's parallel and turn-based APIs, behind one way to reset and step."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...core.errors import EnvError, InputError


class AgentStep(NamedTuple):
    """What PettingZoo's `last()` gives an agent. Unless it has ended, the agent acts next."""

    observation: Any
    """None for an agent that has ended without one."""
    reward: Any
    """All that the agent has gathered since its last action."""
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]

    @property
    def has_ended(self) -> bool:
        return self.terminated or self.truncated


AgentSteps = dict[Any, AgentStep]


def is_pettingzoo(env: object) -> bool:
    library = sys.modules.get("pettingzoo")
    return bool(library and isinstance(env, (library.AECEnv, library.ParallelEnv)))


def registered_spec(env_id: str) -> Any:
    """The id's entry in PettingZoo's registries, if it has one. Parallel steps are the faster."""
    library, near_miss = sys.modules.get("pettingzoo"), None
    for kind in ("parallel", "aec") if hasattr(library, "spec") else ():
        try:
            return sys.modules["pettingzoo"].spec(kind, env_id)
        except Exception as error:  # of several classes, none of which is exported
            if "/" in env_id and type(error).__name__ in ("NameNotFound", "VersionNotFound"):
                near_miss = error
    if near_miss:  # Gymnasium would say that the namespace is missing
        raise InputError(f"env.id: {near_miss}")
    return None


def api_of(env: Any) -> ParallelAPI | TurnAPI:
    is_parallel = isinstance(env, sys.modules["pettingzoo"].ParallelEnv)
    return ParallelAPI(env) if is_parallel else TurnAPI(env)


def layers_of(env: Any) -> list[Any]:
    """The wrappers, outermost first, and then the environment itself."""
    inner = (vars(env).get(name) for name in ("env", "aec_env"))
    return [env, *next((layers_of(one) for one in inner if is_pettingzoo(one)), [])]


class ParallelAPI:
    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, seed: int | None) -> AgentSteps:
        _forget_last_episode(self._env)
        returned = self._env.reset(seed=seed)
        if not (isinstance(returned, tuple) and len(returned) == 2):
            raise EnvError("reset must return `observations, infos`, two dicts by agent")
        observations, infos = returned
        return {
            agent: AgentStep(_of(agent, observations), 0.0, False, False, infos.get(agent) or {})
            for agent in self._env.agents
        }

    def step(self, actions: dict[Any, Any]) -> AgentSteps:
        acted = list(actions)
        observations, rewards, terminations, truncations, infos = self._env.step(actions)
        live, steps = set(self._env.agents), {}
        absent = (agent for agent in rewards if agent not in live and rewards[agent])
        rewarded = (agent for agent in absent if agent in self._env.possible_agents)
        for agent in dict.fromkeys([*acted, *self._env.agents, *rewarded]):
            truncated = bool(truncations.get(agent))
            terminated = bool(terminations.get(agent)) or not (truncated or agent in live)
            if terminated or truncated:  # others may step before this is read
                observation = copy.deepcopy(observations.get(agent))
            else:
                observation = _of(agent, observations)
            reward, info = rewards.get(agent, 0.0), infos.get(agent) or {}
            steps[agent] = AgentStep(observation, reward, terminated, truncated, info)
        return steps

    def waiting(self) -> AgentSteps:
        return {}


class TurnAPI:
    """For an `AECEnv`."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, seed: int | None) -> AgentSteps:
        _forget_last_episode(self._env)
        self._env.reset(seed=seed)
        return self._until_a_turn()

    def step(self, actions: dict[Any, Any]) -> AgentSteps:
        env, before = self._env, list(self._env.agents)
        env.step(actions[env.agent_selection])
        if gone := [agent for agent in before if agent not in env.agents]:
            raise EnvError(
                f"{gone[0]} left `agents` without having been told of its end, so its last reward "
                "would be lost. Set its entry of `terminations` or `truncations`, and leave the "
                "removal to self._was_dead_step(action)"
            )
        return self._until_a_turn()

    def waiting(self) -> AgentSteps:
        """The last steps of the agents whose turn it is not, for an episode that is cut short."""
        env = self._env
        return {
            agent: AgentStep(
                copy.deepcopy(env.observe(agent)),
                env._cumulative_rewards[agent],
                bool(env.terminations[agent]),
                True,
                env.infos[agent] or {},
            )
            for agent in env.agents
            if agent != env.agent_selection
        }

    def _until_a_turn(self) -> AgentSteps:
        """An agent that has ended gets one more turn, in which it must pass."""
        env = self._env
        steps: AgentSteps = {}
        while env.agents:
            if (agent := env.agent_selection) in steps:
                raise EnvError(
                    f"{agent} has ended, and is still in `agents` after its step(None). For an "
                    "agent that has ended, step has to call self._was_dead_step(action)"
                )
            observation, reward, terminated, truncated, info = env.last()
            step = AgentStep(observation, reward, bool(terminated), bool(truncated), info or {})
            if not step.has_ended:
                return {**steps, agent: step}
            steps[agent] = step._replace(observation=copy.deepcopy(observation))
            env.step(None)
        return steps


def _forget_last_episode(env: Any) -> None:
    """`AECEnv` leaves this behind, also below a parallel wrapper. It would count as state."""
    vars(env.unwrapped).pop("_skip_agent_selection", None)


def _of(agent: Any, observations: Mapping[Any, Any]) -> Any:
    if agent not in observations:
        raise EnvError(f"{agent} is in `agents`, but was given no observation")
    return observations[agent]
