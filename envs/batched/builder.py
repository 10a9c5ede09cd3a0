"""Builds a batched simulator: whole for training, and with one environment for playing."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from rollyard.core.errors import InputError, RollyardError
from rollyard.core.protocols import State
from rollyard.envs.batched.simulator import Simulator, info_column, is_from_envpool, map_leaves
from rollyard.envs.config import EnvConfig
from rollyard.envs.portable.builder import Env, EnvBuilder, with_tuples
from rollyard.envs.portable.mask_sources import MaskSetting, mask_sources
from rollyard.envs.portable.mistakes import in_one_line


def is_batched(config: EnvConfig, maker: EnvSpec | Callable[..., Any]) -> bool:
    """What `env.batched` says, or else whether the maker shows that it builds a whole batch."""
    if config.batched is not None:
        return config.batched
    if isinstance(maker, EnvSpec):
        return maker.entry_point is None
    if isinstance(maker, type) and issubclass(maker, VectorEnv | gym.Env):
        return issubclass(maker, VectorEnv)
    try:
        return is_from_envpool(maker) or "num_envs" in inspect.signature(maker).parameters
    except ValueError:  # native code has no signature
        return False


@dataclass(frozen=True)
class BatchedBuilder(EnvBuilder):
    """Its wrappers are vector wrappers."""

    metrics: tuple[str, ...]
    action_mask: MaskSetting

    @classmethod
    def of(
        cls,
        config: EnvConfig,
        maker: EnvSpec | Callable[..., Any],
        wrappers: list[tuple[str, Callable[..., Any]]],
    ) -> Self:
        if config.lives:
            raise InputError("env.lives: a batched simulator must end its own episodes. Remove it.")
        if config.action_repeat > 1:
            raise InputError(
                "env.action_repeat: the environments of a batched simulator cannot stop repeating "
                "one by one. Remove the key, and repeat actions inside the simulator."
            )
        return cls(config.id, maker, wrappers, [], tuple(config.metrics), config.action_mask)

    def build(self, arguments: Sequence[dict[str, Any]], limit: int | None, render: bool) -> Env:
        """One environment, in a simulator of its own.

        A batch may share one generator, so only then does an episode depend on its seed alone.
        """
        simulator = self.simulator(arguments, 1, limit, render)
        kind = _SavingSingleEnv if simulator.can_save_state() else _SingleEnv
        env = kind(simulator, self.metrics)
        return gym.wrappers.TimeLimit(env, limit) if limit else env

    def simulator(
        self, arguments: Sequence[dict[str, Any]], count: int, limit: int | None, render: bool
    ) -> Simulator:
        """`arguments` are the simulator's, and then each wrapper's."""
        if "num_envs" in arguments[0]:
            raise InputError("env.kwargs: remove num_envs, and set env.count.")
        kwargs = {**arguments[0], "num_envs": count}
        if render and self._takes_render_mode():
            kwargs["render_mode"] = "rgb_array"
        what = f"env.id: cannot build {self.name} from env.kwargs and num_envs={count}"
        try:
            if isinstance(self.maker, EnvSpec):
                kwargs |= {"max_episode_steps": limit} if limit else {}
                env = gym.make_vec(self.maker, **kwargs)
            else:
                env = _checked(self.maker(**with_tuples(self.maker, kwargs)), self.name)
            for (name, wrap), given in zip(self.wrappers, arguments[1:], strict=True):
                what = f"env.wrappers: cannot apply {name} to a VectorEnv"
                env = _checked(wrap(env, **with_tuples(wrap, given)), name)
        except RollyardError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"{what}: {in_one_line(error)}") from None
        try:
            return self._usable(env, count, limit)
        except BaseException:
            env.close()
            raise

    def _usable(self, env: VectorEnv[Any, Any, Any], count: int, limit: int | None) -> Simulator:
        if (found := getattr(env, "num_envs", None)) != count:
            raise InputError(
                f"env.id: {self.name} was given num_envs={count}, but its VectorEnv has "
                f"num_envs={found}. Build as many environments as are asked for."
            )
        simulator = Simulator(env, self.name)
        if limit and not simulator.can_reset_some and not isinstance(self.maker, EnvSpec):
            raise InputError(
                f"env.time_limit: {self.name} resets its environments itself, so only it can end "
                "an episode. Give it the limit in env.kwargs, or use the autoreset mode DISABLED."
            )
        spaces = simulator.observation_space, simulator.action_space
        if outside := [x.key for x in mask_sources(self.action_mask, *spaces) if x.is_outside]:
            raise InputError(
                f"env.action_mask: a batched simulator cannot give its masks by {outside[0]}. Put "
                "them into the observation, or give env.id a single environment."
            )
        if simulator.has_action_masks() and self.action_mask is None:
            raise InputError(
                f"env.action_mask: {self.name} has action_masks(), which a batched simulator "
                "cannot use. Name a key of the observation, or set env.action_mask={} for no mask."
            )
        return simulator


def _checked(env: object, name: str) -> VectorEnv[Any, Any, Any]:
    if not isinstance(env, VectorEnv):
        raise InputError(
            f"{name} must return a gymnasium.vector.VectorEnv, but gave {type(env).__name__}. "
            "If env.id gives a single environment, set env.batched=false."
        )
    return env


class _SingleEnv(gym.Env[Any, Any]):
    """A simulator of one environment, as an ordinary environment."""

    def __init__(self, simulator: Simulator, metrics: Sequence[str]) -> None:
        self._simulator, self._metrics = simulator, metrics
        self.observation_space = simulator.observation_space
        self.action_space = simulator.action_space
        self.metadata, self.render_mode = simulator.env.metadata, simulator.env.render_mode

    @property
    def simulator_layers(self) -> list[Any]:
        """What is watched for state that no seed determines."""
        return self._simulator.watched()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        assert seed is not None
        super().reset(seed=seed)
        return self._only(self._simulator.reset(seed)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self._simulator.step(
            map_leaves(lambda x: np.asarray(x)[None], self.action_space, action)
        )
        values = {key: info_column(step, key).item() for key in self._metrics}
        info = {key: value for key, value in values.items() if not math.isnan(value)}
        ends = step.terminated.item(), step.truncated.item()
        return self._only(step.observation), step.reward.item(), *ends, info

    def render(self) -> Any:
        pictures: Any = self._simulator.env.render()
        return None if pictures is None else pictures[0]

    def close(self) -> None:
        self._simulator.env.close()

    def _only(self, observation: Any) -> Any:
        return map_leaves(lambda leaf: leaf[0], self.observation_space, observation)


class _SavingSingleEnv(_SingleEnv):
    """Lets the environment check try the simulator's `get_state` and `set_state`."""

    def get_state(self) -> State:
        return self._simulator.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._simulator.set_state(dict(state))
