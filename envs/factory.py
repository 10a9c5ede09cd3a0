"""From a config to a Gymnasium environment."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rollyard.core.errors import InputError
from rollyard.envs import families, files, variables
from rollyard.envs.config import EnvConfig
from rollyard.envs.control.names import PREFIX as CONTROL
from rollyard.envs.control.names import control_maker
from rollyard.envs.portable.instance import Instance
from rollyard.envs.portable.recipes import Recipe, find_maker, find_wrappers
from rollyard.envs.proxy import Proxy


@dataclass(frozen=True)
class Factory:
    """A config whose names have been looked up. It can be sent to a subprocess."""

    config: EnvConfig
    recipe: Recipe | None
    """None with `env.python`, which looks them up for itself."""

    @classmethod
    def of(cls, config: EnvConfig) -> Self:
        if config.python:
            return cls(config, None)
        wrappers = find_wrappers([wrapper.id for wrapper in config.wrappers])
        return cls(config, Recipe(config.id, _maker(config.id), wrappers))

    def build(self, *, render: bool = False) -> Instance | Proxy:
        config = self.config
        arguments = variables.resolve(files.relocated(files.arguments(config)))
        if not self.recipe:
            return Proxy(config, arguments, render)
        try:
            return Instance(self.recipe, arguments, config.time_limit, render)
        except InputError as error:
            raise InputError(variables.redact(str(error), config)) from None


def _maker(name: str) -> EnvSpec | Callable[..., Any]:
    if ":" not in name and name.startswith(CONTROL) and name not in gym.registry:
        return control_maker(name)
    return find_maker(name, families.register)
