"""From a config to a Gymnasium environment."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rollyard.core.errors import InputError
from rollyard.envs import input_paths
from rollyard.envs.config import VERSION, EnvConfig
from rollyard.envs.portable import variables
from rollyard.envs.portable.builder import EnvBuilder, find_maker, find_wrappers
from rollyard.envs.portable.instance import Instance
from rollyard.envs.portable.normalizers import OBSERVATION, REWARD
from rollyard.envs.proxy import Proxy
from rollyard.envs.suite import families
from rollyard.envs.suite.control.names import PREFIX as CONTROL
from rollyard.envs.suite.control.names import control_maker


@dataclass(frozen=True)
class Factory:
    """A config whose names have been looked up. It can be sent to a subprocess."""

    config: EnvConfig
    recipe: EnvBuilder | None
    """None with `env.python`, which looks them up for itself."""
    version: int = VERSION
    """That of the `Spaces` of the policy that is to act in it."""
    normalized_rewards: bool = False
    """Whether steps give a `NormalizeReward`'s rewards. An episode's return never holds them."""

    @classmethod
    def of(cls, config: EnvConfig, version: int = VERSION) -> Self:
        if config.python:
            return cls(config, None, version)
        wrappers = find_wrappers([wrapper.id for wrapper in config.wrappers])
        return cls(config, EnvBuilder(config.id, _maker(config.id), wrappers), version)

    def for_learning(self) -> Self:
        """An agent goes on with the rewards that it began with."""
        return replace(self, normalized_rewards=self.version == 1)

    def build(self, *, render: bool = False) -> Instance | Proxy:
        config, kept = self.config, self._kept_normalizers()
        arguments = variables.resolve(input_paths.relocated(input_paths.arguments(config)))
        if not self.recipe:
            return Proxy(config, arguments, render, kept)
        try:
            return Instance(self.recipe, arguments, config.time_limit, render, kept)
        except InputError as error:
            raise InputError(variables.redact(str(error), config)) from None

    def _kept_normalizers(self) -> list[str]:
        if self.version == 1:
            return [OBSERVATION, REWARD]
        return [REWARD] if self.normalized_rewards else []


def _maker(name: str) -> EnvSpec | Callable[..., Any]:
    if ":" not in name and name.startswith(CONTROL) and name not in gym.registry:
        return control_maker(name)
    return find_maker(name, families.register)
