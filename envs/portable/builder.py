"""Looks up `env.id` and `env.wrappers`, and builds a Gymnasium environment from them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from ...core.errors import InputError, RollyardError, suggest
from . import file_accesses, mistakes

Env = gym.Env[Any, Any]


@dataclass(frozen=True)
class EnvBuilder:
    """The environment and the wrappers that a config names, imported and ready to be built."""

    name: str
    maker: EnvSpec | Callable[..., Any]
    wrappers: list[tuple[str, Callable[..., Any]]]

    def build(self, arguments: Sequence[dict[str, Any]], limit: int | None, render: bool) -> Env:
        """`arguments` are the environment's, and then each wrapper's."""
        what = f"env.id: cannot build {self.name}{' from env.kwargs' if arguments[0] else ''}"
        env = None
        try:
            env = self._make(arguments[0], limit, render)
            for (name, wrap), kwargs in zip(self.wrappers, arguments[1:]):
                what = f"env.wrappers: cannot apply {name}"
                env = _checked(wrap(env, **kwargs), name)
        except RollyardError:
            raise
        except (Exception, SystemExit) as error:
            problem = (env is not None and mistakes.wrong_space(env)) or mistakes.in_one_line(error)
        else:
            what, problem = "env.id", mistakes.wrong_space(env) or ""
            if not problem:
                return env
        if env is not None:
            with contextlib.suppress(Exception):  # the first error is the one to report
                env.close()
        raise InputError(f"{what}: {problem}")

    def _make(self, kwargs: dict[str, Any], limit: int | None, render: bool) -> Env:
        if render and self._takes_render_mode():
            kwargs["render_mode"] = "rgb_array"
        if isinstance(self.maker, EnvSpec):
            if limit:
                kwargs["max_episode_steps"] = limit
            return gym.make(self.maker, **{"disable_env_checker": True, **kwargs})
        env = _checked(self.maker(**kwargs), self.name)
        return gym.wrappers.TimeLimit(env, limit) if limit else env

    def _takes_render_mode(self) -> bool:
        if isinstance(self.maker, EnvSpec):
            return True
        return any(
            parameter.name == "render_mode" or parameter.kind is parameter.VAR_KEYWORD
            for parameter in inspect.signature(self.maker).parameters.values()
        )


def search_working_directory() -> None:
    """Lets imports find the user's modules in the working directory."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))


def find_wrappers(names: Sequence[str]) -> list[tuple[str, Callable[..., Any]]]:
    return [(name, _callable(name, "env.wrappers")) for name in names]


def find_maker(
    name: str, register: Callable[[], None] = lambda: None
) -> EnvSpec | Callable[..., Any]:
    """Finds what `env.id` names. `register` adds ids, after the user's module is imported."""
    module, _, registered = name.rpartition(":")
    if module:
        imported = _import(module, "env.id")
        is_id = registered in gym.registry or not registered.replace(".", "_").isidentifier()
        if hasattr(imported, registered) or not is_id:
            return _callable(name, "env.id")
    register()
    try:
        spec = gym.spec(registered)
    except gym.error.Error as error:
        raise InputError(
            f"env.id: unknown environment {name}. {error} "
            "For an environment of your own, write module:callable."
        ) from None
    if isinstance(spec.entry_point, str):
        _import(spec.entry_point.partition(":")[0], "env.id")
    return spec


def _callable(name: str, key: str) -> Callable[..., Any]:
    module_name, _, path = name.partition(":")
    if not path:
        raise InputError(f"{key}: write {name} as module:callable, with a colon.")
    module = _import(module_name, key)
    try:
        found: object = functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        public = [attribute for attribute in dir(module) if not attribute.startswith("_")]
        raise InputError(f"{key}: {module_name} has no {path}. {suggest(path, public)}") from None
    if not callable(found):
        raise InputError(f"{key}: {name} is not a class or a function.")
    return found


def _import(name: str, key: str) -> ModuleType:
    if name.count(".") > 32:  # Python would recurse once for each
        raise InputError(f"{key}: {name[:57]}... has too many dots to be a module's name.")
    search_working_directory()
    try:
        return file_accesses.log_of(name).call(importlib.import_module, name)
    except RollyardError:  # a signal, during a slow import
        raise
    except (Exception, SystemExit) as error:
        problem, advice = mistakes.in_one_line(error), ""
        if name.startswith("gymnasium.envs.mujoco") and __name__.startswith("rollyard."):
            advice = " Install the mujoco extra: pip install '.[mujoco]' in Rollyard's folder."
        elif name.endswith(".py") or "/" in name:
            advice = " Name a module as you would import it: dots, and no .py."
        raise InputError(f"{key}: cannot import {name}: {problem}.{advice}") from None


def _checked(env: object, name: str) -> Env:
    if not isinstance(env, gym.Env):
        raise InputError(mistakes.not_an_env(env, name))
    return env
