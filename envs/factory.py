"""An `env` config whose names have been looked up, from which environments are built."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rollyard.core.player_names import names_a_callable
from rollyard.envs import input_paths
from rollyard.envs.batched.builder import BatchedBuilder, is_batched
from rollyard.envs.config import VERSION, EnvConfig
from rollyard.envs.portable import env_variables
from rollyard.envs.portable.builder import EnvBuilder, find_callable, find_maker, find_wrappers
from rollyard.envs.portable.joint_env import IGNORED_STATE
from rollyard.envs.portable.normalizers import OBSERVATION, REWARD
from rollyard.envs.portable.runner import RunnerSettings
from rollyard.envs.portable.seating import FixedPlayer, SeatSettings
from rollyard.envs.suite import bit_flipping, control, distractors, families


@dataclass(frozen=True)
class Factory:
    """What `open_vec_env` builds from. It can be pickled, and holds no variable's value."""

    config: EnvConfig
    builder: EnvBuilder | None
    """None with `env.python`, which looks the names up for itself."""
    version: int = VERSION
    """The `Spaces.version` of the policy that is to act in the environments."""
    normalized_rewards: bool = False
    """Whether steps give a `NormalizeReward`'s rewards. An episode's return never holds them."""
    players: Mapping[str, FixedPlayer] = field(default_factory=dict)
    """The fixed players by name. They may be in a store, so the caller has to load them."""

    @classmethod
    def of(cls, config: EnvConfig, version: int = VERSION) -> Self:
        if config.python:
            return cls(config, None, version)
        wrappers = find_wrappers([wrapper.id for wrapper in config.wrappers])
        if not is_batched(config, maker := _maker(config.id)):
            names = filter(names_a_callable, config.player_names)
            controllers = [(name, find_callable(name, "controller")) for name in names]
            return cls(config, EnvBuilder(config.id, maker, wrappers, controllers), version)
        return cls(config, BatchedBuilder.of(config, maker, wrappers), version)

    @property
    def is_batched(self) -> bool:
        return isinstance(self.builder, BatchedBuilder)

    def for_learning(self) -> Self:
        """An agent that began with normalised rewards, under version 1, goes on with them."""
        return replace(self, normalized_rewards=self.version == 1)

    def runner_settings(self, render: bool = False) -> RunnerSettings:
        """Resolves the variables and paths in the config, as this machine has them."""
        config = self.config
        located = env_variables.map_texts(input_paths.located, input_paths.arguments(config))
        return RunnerSettings(
            arguments=env_variables.resolve(located),
            time_limit=config.time_limit,
            action_repeat=config.action_repeat,
            metrics={key: (rule.reduce, rule.missing) for key, rule in config.metrics.items()},
            lives=config.lives,
            restore=config.restore,
            render=render,
            kept_normalizers=self._kept_normalizers(),
            normalized_rewards=self.normalized_rewards,
            redactor=env_variables.redactor(config),
            action_mask=config.action_mask if self.version > 1 else config.action_mask or {},
            seats=SeatSettings(
                config.players,
                config.opponents or (),
                config.sides or (),
                IGNORED_STATE not in config.ignore,
                self.players,
            ),
        )

    def _kept_normalizers(self) -> list[str]:
        if self.version == 1:
            return [OBSERVATION, REWARD]
        return [REWARD] if self.normalized_rewards else []


def _maker(name: str) -> EnvSpec | Callable[..., Any]:
    if ":" not in name and name.startswith(control.PREFIX) and name not in gym.registry:
        return control.find_task(name)
    return find_maker(name, _register_suite)


def _register_suite() -> None:
    families.register()
    bit_flipping.register()
    distractors.register()
