"""Looks up `env.id` and `env.wrappers`, and builds an environment from them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ...core.errors import InputError, RollyardError, suggest
from . import file_accesses, main_code, mistakes
from .pettingzoo_apis import is_pettingzoo, registered_spec

Env = gym.Env[Any, Any]
_REGISTERED_BY = {
    "ale_py": r"ALE/.*|\w+NoFrameskip-v[04]|(Pong|Breakout|Qbert|Seaquest|SpaceInvaders)-v[04]",
    "minigrid": r"(MiniGrid|BabyAI)-.*",
    "mpe2": r"mpe/.*",
    "pettingzoo": r"(butterfly|classic|sisl)/.*",
}
"""Well-known ids, by the module whose import registers them."""
_EXTRAS = {
    "ale_py": "atari",
    "gymnasium.envs.mujoco": "mujoco",
    "mpe2": "pettingzoo",
    "pettingzoo": "pettingzoo",
}


@dataclass(frozen=True)
class EnvBuilder:
    """The environment and the wrappers that a config names, imported and ready to be built."""

    name: str
    maker: EnvSpec | Callable[..., Any]
    wrappers: list[tuple[str, Callable[..., Any]]]
    controllers: list[tuple[str, Callable[..., Any]]]
    """Those of the fixed players, whose code counts as the environment's."""

    @property
    def callables(self) -> dict[str, Callable[..., Any]]:
        """The wrappers and the controllers, by name."""
        return dict(self.wrappers + self.controllers)

    def build(self, arguments: Sequence[dict[str, Any]], limit: int | None, render: bool) -> Env:
        """`arguments` are the environment's, and then each wrapper's.

        It may give a PettingZoo environment, to which the caller has to apply the `limit`.
        """
        what = f"env.id: cannot build {self.name}{' from env.kwargs' if arguments[0] else ''}"
        env = None
        try:
            env = self._make(arguments[0], limit, render)
            for (name, wrap), kwargs in zip(self.wrappers, arguments[1:]):
                what = f"env.wrappers: cannot apply {name}"
                inner, env = env, _checked(wrap(env, **with_tuples(wrap, kwargs)), name)
                env = _limited(env, limit) if is_pettingzoo(inner) else env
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
            entry = self.maker.entry_point
            kwargs = with_tuples(
                load_env_creator(entry) if isinstance(entry, str) else entry, kwargs
            )
            if limit:
                kwargs["max_episode_steps"] = limit
            return gym.make(self.maker, **{"disable_env_checker": True, **kwargs})
        return _limited(_checked(self.maker(**with_tuples(self.maker, kwargs)), self.name), limit)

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
    return [(name, find_callable(name, "env.wrappers")) for name in names]


def find_maker(
    name: str, register: Callable[[], None] = lambda: None
) -> EnvSpec | Callable[..., Any]:
    """Finds what `env.id` names. `register` adds ids, after the user's module is imported."""
    module, _, registered = name.rpartition(":")
    if module:
        imported = _import(module, "env.id")
        is_id = registered in gym.registry or not registered.replace(".", "_").isidentifier()
        if hasattr(imported, registered) or not is_id:
            return find_callable(name, "env.id")
    register()
    try:
        spec = gym.spec(registered)
    except gym.error.Error as error:
        if module and (found := registered_spec(registered)):
            return _pettingzoo_maker(found)
        if not module and (owner := _registering_module(name)):
            advice = "" if importlib.util.find_spec(owner) else _installation(owner)
            raise InputError(
                f"env.id: {name} is registered by importing {owner}. "
                f"Write env.id={owner}:{name}.{advice}"
            ) from None
        raise InputError(
            f"env.id: unknown environment {name}. {error} "
            "For an id that a package registers, write module:id. "
            "For an environment of your own, write module:callable."
        ) from None
    if isinstance(spec.entry_point, str):
        if spec.entry_point.startswith(main_code.PREFIX):  # which no subprocess could look up
            return replace(spec, entry_point=find_callable(spec.entry_point, "env.id"))
        _import(spec.entry_point.partition(":")[0], "env.id")
    return spec


def _pettingzoo_maker(spec: Any) -> Callable[..., Any]:
    entry = spec.entry_point
    make = find_callable(entry, "env.id") if isinstance(entry, str) else entry
    defaults = {"max_cycles": spec.max_cycles} if spec.max_cycles not in (None, -1) else {}
    return functools.update_wrapper(functools.partial(make, **{**defaults, **spec.kwargs}), make)


def find_callable(name: str, key: str) -> Callable[..., Any]:
    module_name, _, path = name.partition(":")
    if not path:
        raise InputError(f"{key}: write {name} as module:callable, with a colon.")
    module = _import(module_name, key)
    try:
        found: object = functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        if module_name == main_code.MAIN:
            raise InputError(
                f"{key}: {path} is not defined in this process. {name} names a class or function "
                "of the running script or notebook: define it there first. For a command or "
                "another process to import it, move it to a module of its own."
            ) from None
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
        if name == main_code.MAIN:
            main_code.load_received()
        return file_accesses.log_of(name).call(importlib.import_module, name)
    except RollyardError:  # a signal, during a slow import
        raise
    except (Exception, SystemExit) as error:
        problem, advice = mistakes.in_one_line(error), ""
        is_a_games_need = name.startswith("pettingzoo.") and "pettingzoo" in sys.modules
        if name.startswith((*_EXTRAS, *_REGISTERED_BY)) and not is_a_games_need:
            advice = _installation(name)
        elif name.endswith(".py") or "/" in name:
            advice = " Name a module as you would import it: dots, and no .py."
        raise InputError(f"{key}: cannot import {name}: {problem}.{advice}") from None


def _registering_module(env_id: str) -> str | None:
    return next((name for name, ids in _REGISTERED_BY.items() if re.fullmatch(ids, env_id)), None)


def _installation(module: str) -> str:
    extra = next((extra for name, extra in _EXTRAS.items() if module.startswith(name)), None)
    if extra and __name__.startswith("rollyard."):  # and not under `env.python`
        return f" Install the {extra} extra: pip install '.[{extra}]' in Rollyard's folder."
    return f" Install {module}." if module in _REGISTERED_BY else ""


def with_tuples(function: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A config has only lists. A parameter gets a tuple if its type or its default asks for one."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a compiled class may have no signature
        return kwargs
    tuples = {}
    for parameter in (parameters[key] for key in kwargs if key in parameters):
        kinds = re.findall(r"tuple|list|sequence|iterable", str(parameter.annotation).lower())
        if set(kinds) == {"tuple"} or (not kinds and isinstance(parameter.default, tuple)):
            tuples[parameter.name] = _as_tuple(kwargs[parameter.name])
    return {**kwargs, **tuples}


def _as_tuple(value: Any) -> Any:
    return tuple(map(_as_tuple, value)) if isinstance(value, list) else value


def _limited(env: Env, limit: int | None) -> Env:
    return gym.wrappers.TimeLimit(env, limit) if limit and isinstance(env, gym.Env) else env


def _checked(env: Any, name: str) -> Env:
    if isinstance(env, gym.vector.VectorEnv):
        env.close()
        raise InputError(
            f"{name} gave a VectorEnv. To train on it as a batch, give the callable of env.id a "
            "parameter num_envs. If its **kwargs take that, set env.batched=true. A batch cannot "
            "be used with env.python."
        )
    if not (isinstance(env, gym.Env) or is_pettingzoo(env)):
        raise InputError(mistakes.not_an_env(env, name))
    return cast(Env, env)
