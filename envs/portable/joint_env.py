"""A PettingZoo environment as one Gymnasium environment, with joint observations and actions.

So every kind of `VecEnv` steps it, and it is collected from, played, replayed and filmed like any
other. Fixed players are part of it: a step runs until one of the policy's agents has to act.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces as gs

from ...core.errors import EnvError, InputError, RollyardError
from . import mistakes
from .agent_masks import USUAL_KEY, AgentMasks
from .mask_sources import MaskSetting
from .nesting import Space, leaves, look_up, nested
from .pettingzoo_apis import AgentStep, AgentSteps, api_of, layers_of
from .seating import Seating, SeatSettings
from .serialization import LEAVES
from .unseeded_state import offers_state

if TYPE_CHECKING:
    from ...core.protocols import Array

ACTING, REWARD = "acting", "agent_reward"
TERMINATED, TRUNCATED = "agent_terminated", "agent_truncated"
"""Entries `[agent]` of a joint observation. A reward is that since the agent's last action."""
STATE = "state"
IGNORED_STATE = "state()"
"""The entry of `env.ignore` that keeps `state()` from being called."""
LARGEST_STATE = 10_000
TEAM_RETURN, AGENT_RETURN = "team_return", "return."
"""Among an episode's metrics. An agent's name follows `AGENT_RETURN`."""

JointObservation = tuple[dict[str, Any], list["Array"], dict[str, Any]]
"""Each agent's observation, the masks that are outside those, and the entries named above."""
_ABSENT = AgentStep(None, 0.0, False, False, {})


class JointEnv(gym.Env):  # type: ignore[type-arg]
    """Its spaces are Dicts by agent, and an episode's return is the mean of the policy's agents'.

    An observation shows those of them that have to act, and those that have just ended. The others'
    observations are blank, and their actions are ignored.
    """

    def __init__(
        self, env: Any, settings: SeatSettings, action_mask: MaskSetting, time_limit: int | None
    ) -> None:
        self._env, self._api, self._time_limit = env, api_of(env), time_limit
        self.simulator_layers = layers_of(env)
        self.metadata = getattr(env, "metadata", {})
        self.render_mode = getattr(env, "render_mode", None)
        first = self._api.reset(3)  # not one of training's seeds
        if not (possible := getattr(env, "possible_agents", None)):
            raise InputError(
                f"env.id: {type(env.unwrapped).__name__} has no possible_agents. List every agent "
                "that may take part there."
            )
        self._names = {agent: str(agent) for agent in possible}
        self._ids = {name: agent for agent, name in self._names.items()}
        observation = gs.Dict([(name, env.observation_space(x)) for name, x in self._ids.items()])
        action = gs.Dict([(name, env.action_space(x)) for name, x in self._ids.items()])
        self.observation_space, self.action_space = observation, action
        self._blank = {name: blank(space) for name, space in observation.spaces.items()}
        masked = {x: step for x, step in self._api.waiting().items() if USUAL_KEY in step.info}
        first_steps = {str(agent): step for agent, step in {**masked, **first}.items()}
        self._masks = AgentMasks(action_mask, observation, action, first_steps)
        self.action_mask = self._masks.setting or None
        self._state = self._first_state() if settings.gives_state else None
        self._seating = Seating(list(self._ids), settings)
        self._seating.seat_players(self)
        self._lineup = self._seating.draw(np.random.default_rng(0))
        self._returns: dict[str, float] = {}

    def agents(self) -> dict[str, Any]:
        """The fields of `Agents`."""
        return {
            "names": list(self._ids),
            "fixed": [name for name in self._ids if name in self._seating.fixed],
            "sides": self._seating.sides,
            "state_size": 0 if self._state is None else len(self._state),
        }

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        # Unlike `np_random`, this stream is not the one that the environment gets from the seed.
        self._lineup = self._seating.draw(np.random.default_rng([seed or 0, 1]))
        self._frames, self._scored = 0, (0.0, 0)
        self._returns = {}  # of the agents that have taken part
        self._ended: set[str] = set()
        self._acting: dict[str, AgentStep] = {}
        self._shown: dict[str, AgentStep] = {}
        self._advance(self._api.reset(seed))
        return self._own_observation(), {}

    def step(self, action: Mapping[str, Any]) -> tuple[Any, float, bool, bool, Any]:
        self._frames, self._shown = self._frames + 1, {}
        if self._acting:  # or else fixed players ended the episode before the policy's first turn
            self._advance(self._step_with(action))
        if self._acting and self._frames == self._time_limit:
            cut = {self._ids[name]: step for name, step in self._acting.items()}
            self._take({agent: x._replace(reward=0, truncated=True) for agent, x in cut.items()})
            self._take(self._api.waiting())
        is_over = not self._acting
        truncated = is_over and any(x.truncated and not x.terminated for x in self._shown.values())
        info = _Infos({name: step.info for name, step in self._shown.items()})
        return self._own_observation(), self._reward(), is_over and not truncated, truncated, info

    def scores(self) -> dict[str, float]:
        """The metrics that every episode of several agents has."""
        own, opposing = (self._returns_of(side) for side in self._lineup[:2])
        scores = {TEAM_RETURN: sum(own.values(), 0.0)}
        if self._lineup.opposing:
            ours, theirs = (fmean(side.values() or [0]) for side in (own, opposing))
            scores.update(games_won=float(ours > theirs), games_lost=float(ours < theirs))
        return {**scores, **{AGENT_RETURN + name: value for name, value in own.items()}}

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    def _advance(self, steps: AgentSteps) -> None:
        """Lets the fixed players act, until it is the policy's turn or its agents have all left."""
        own = self._lineup.own
        self._take(steps)
        while self._acting and not any(name in self._acting for name in own):
            if self._ended.issuperset(own):
                self._acting = {}
                self._take(self._api.waiting())
            else:
                self._take(self._step_with({}))

    def _step_with(self, own_actions: Mapping[str, Any]) -> AgentSteps:
        actions = dict(own_actions)
        for agents, act in self._lineup.players:
            if steps := {name: self._acting[name] for name in agents if name in self._acting}:
                chosen = act(self._observation(steps))
                actions.update({name: chosen[name] for name in steps})
        return self._api.step({self._ids[name]: actions[name] for name in self._acting})

    def _take(self, steps: AgentSteps) -> None:
        before, self._acting = self._acting, {}
        for agent, step in steps.items():
            if (name := self._names.get(agent)) is None:
                raise EnvError(f"{agent} takes part, but is not in possible_agents")
            reward = _number(step.reward, name)
            self._returns[name] = self._returns.get(name, 0.0) + reward
            if not step.has_ended:
                self._acting[name] = step
                self._ended.discard(name)
            elif name not in self._ended:
                self._ended.add(name)
                if step.observation is None and name in before:
                    step = step._replace(observation=before[name].observation)
            else:  # a reward after its end counts, but follows no action
                continue
            if name in self._lineup.own:
                earlier = self._shown.get(name, _ABSENT).reward
                self._shown[name] = step._replace(reward=earlier + reward)

    def _reward(self) -> float:
        """The change in the mean return, which also moves when an agent joins."""
        own = self._returns_of(self._lineup.own)
        (before, count), total = self._scored, sum(own.values())
        self._scored = total, len(own)
        return total / max(len(own), 1) - before / max(count, 1)

    def _returns_of(self, agents: Sequence[str]) -> dict[str, float]:
        return {name: self._returns[name] for name in agents if name in self._returns}

    def _own_observation(self) -> JointObservation:
        if self._state is not None and self._acting:
            self._state = self._next_state(self._state)
        elif self._state is not None and any(step.truncated for step in self._shown.values()):
            with contextlib.suppress(Exception):  # `state` need not work once all agents have left
                self._state = self._next_state(self._state)
        return self._observation(self._shown)

    def _observation(self, shown: Mapping[str, AgentStep]) -> JointObservation:
        steps = [shown.get(name, _ABSENT) for name in self._ids]
        seen = {name: x.observation for name, x in shown.items() if x.observation is not None}
        entries = {
            ACTING: [step is not _ABSENT and not step.has_ended for step in steps],
            REWARD: [step.reward for step in steps],
            TERMINATED: [step.terminated for step in steps],
            TRUNCATED: [step.truncated for step in steps],
            STATE: self._state,
        }
        masks = self._masks.outside({name: step.info for name, step in shown.items()})
        return {**self._blank, **seen}, masks, entries

    def _first_state(self) -> Array | None:
        """None if there is no `state()`, or it is no short list of numbers."""
        if not callable(self._env.unwrapped.state):  # an attribute of the user's
            return None
        try:
            state = _flat(self._env.state())
        except (NotImplementedError, ValueError):
            return None
        return state if 0 < len(state) <= LARGEST_STATE and not np.isnan(state).all() else None

    def _next_state(self, last: Array) -> Array:
        if len(state := _flat(self._env.state())) != len(last):
            raise EnvError(
                f"state() has {len(state)} numbers, and had {len(last)}. Keep its size, or train "
                f"without it: env.ignore=[{IGNORED_STATE}]"
            )
        return state


class SavingJointEnv(JointEnv):
    """For an environment with `get_state` and `set_state`, and no wrapper or fixed player."""

    def get_state(self) -> dict[str, Any]:
        return {
            "env": self._env.get_state(),
            "random": self._bits and self._bits.state,
            "frames": self._frames,
            "scored": list(self._scored),
            "returns": list(self._returns.items()),
            "ended": sorted(self._ended),
            "acting": [[name, step.observation] for name, step in self._acting.items()],
            "state": self._state,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._env.set_state(state["env"])
        if self._bits and state["random"]:
            self._bits.state = state["random"]
        self._frames, self._scored = state["frames"], tuple(state["scored"])
        self._returns, self._ended = dict(state["returns"]), set(state["ended"])
        self._acting = {name: _ABSENT._replace(observation=x) for name, x in state["acting"]}
        self._state = state["state"]

    @property
    def _bits(self) -> np.random.BitGenerator | None:
        """Those of the environment's `np_random`, which is saved for it as for Gymnasium's."""
        return getattr(getattr(self._env, "np_random", None), "bit_generator", None)


def joint_env(
    env: Any, settings: SeatSettings, action_mask: MaskSetting, time_limit: int | None
) -> gym.Env[Any, Any]:
    """Wraps a PettingZoo environment. Raises InputError, after closing it, if it is unusable."""
    can_save = offers_state(env) and not (settings.players or settings.opponents)
    try:
        joint = (SavingJointEnv if can_save else JointEnv)(env, settings, action_mask, time_limit)
    except (Exception, SystemExit) as error:
        with contextlib.suppress(Exception):  # the first error is the one to report
            env.close()
        if isinstance(error, RollyardError) and not isinstance(error, EnvError):
            raise
        problem = error if isinstance(error, EnvError) else mistakes.in_one_line(error)
        raise InputError(
            f"env.id: cannot start {type(env.unwrapped).__name__}: {problem}"
        ) from None
    return gym.wrappers.TimeLimit(joint, time_limit) if time_limit else joint


class _Infos(Mapping[str, Any]):
    """The infos of a step, by agent. Any other key gives its mean over the agents that have it."""

    def __init__(self, by_agent: dict[str, Mapping[str, Any]]) -> None:
        self._by_agent = by_agent

    def __getitem__(self, key: str) -> Any:
        found = (look_up(info, key) for info in self._by_agent.values())
        if key in self._by_agent or not (values := [x for x in found if x is not None]):
            return self._by_agent[key]
        try:
            return fmean(np.asarray(value).item() for value in values)
        except (TypeError, ValueError):  # which the reader reports, if it needs a number
            return values[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_agent)

    def __len__(self) -> int:
        return len(self._by_agent)


def blank(space: Space) -> Any:
    """The observation of an agent that is not shown: zeros, or a discrete space's first values."""
    parts = [leaf for _, leaf in leaves(space)]
    zeros = (
        np.full(x.shape or (), getattr(x, "start", 0), x.dtype) if isinstance(x, LEAVES) else None
        for x in parts
    )
    return nested(space, zeros)


def _number(reward: Any, agent: str) -> float:
    try:
        return reward if type(reward) is float else float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise EnvError(f"the reward of {agent} is {reward!r:.100}. Give it one number") from None


def _flat(state: Any) -> Array:
    if isinstance(state, (Mapping, tuple, list)):
        parts = state.values() if isinstance(state, Mapping) else state
        return np.concatenate([_flat(part) for part in parts])
    return np.array(state, np.float32).ravel()
