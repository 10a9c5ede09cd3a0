"""A checkpoint that RLlib itself wrote, as an agent that only acts. Opening one runs its code.

No entry point names this agent, so no stored config can lead to its pickles.
"""

import base64
import contextlib
import functools
import importlib
import json
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from ray import cloudpickle
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_context import EnvContext
from ray.tune.registry import ENV_CREATOR, _global_registry

from rollyard.agents.config import AgentConfig
from rollyard.agents.rllib import checkpoint_files
from rollyard.agents.rllib.algorithm_config import refusing
from rollyard.agents.rllib.checkpoint_policies import NewStackPolicy, OldStackPolicy
from rollyard.core.errors import InputError
from rollyard.core.protocols import Arrays, BatchPolicy
from rollyard.envs.portable.builder import search_working_directory
from rollyard.envs.spaces import Spaces

_KNOWN_EVERYWHERE = frozenset(gym.registry)  # before any --import


class CheckpointAgent(AgentConfig):
    """Its weights are the checkpoint's files, by path."""

    imports: tuple[str, ...]

    def policy(self, spaces: Spaces, weights: Arrays) -> BatchPolicy:
        with self._opening(), tempfile.TemporaryDirectory() as folder:
            for name, content in weights.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content.tobytes())
            kind = OldStackPolicy if checkpoint_files.OLD_STATE in weights else NewStackPolicy
            return kind(spaces, _config(weights), Path(folder))

    def sections(self, weights: Arrays) -> dict[str, Any]:
        """Keys of a run's config, as the checkpoint would have evaluated."""
        with self._opening():
            config = _config(weights)
            env = _env_section(config.env, dict(config.env_config))
        return {"env": env, "evaluate": {"deterministic": not config.explore}}

    def trainer(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError("A checkpoint that RLlib wrote can only be played.")

    def steps_per_update(self) -> int:
        return 0

    @contextlib.contextmanager
    def _opening(self) -> Iterator[None]:
        _import(self.imports)
        advice = "(if it lacks a module of yours, run this beside it; or add --import MODULE)"
        with refusing(f"This Ray cannot restore the checkpoint {advice}"):
            yield


def make_env(recipe: str, **changes: Any) -> gym.Env[Any, Any]:
    """An environment that has no name outside its checkpoint."""
    creator, env_config = pickle.loads(base64.b64decode(recipe))
    env: gym.Env[Any, Any] = creator(EnvContext(env_config | changes, worker_index=0))
    return env


def _make_registered(spec: EnvSpec, env_config: dict[str, Any]) -> gym.Env[Any, Any]:
    return gym.make(spec, **env_config)


def _import(names: Sequence[str]) -> None:
    search_working_directory()
    for name in names:
        with refusing(f"--import {name}"):
            importlib.import_module(name)


def _config(files: Arrays) -> Any:
    """With `evaluation_config` merged in."""
    if checkpoint_files.OLD_STATE in files:
        state = pickle.loads(files[checkpoint_files.OLD_STATE].tobytes())
        config = AlgorithmConfig.from_state(state["config"])
    else:
        held = pickle.loads(files[checkpoint_files.NEW_CONFIG].tobytes())
        given = held["ctor_args_and_kwargs"][0][0]
        config = given if isinstance(given, AlgorithmConfig) else AlgorithmConfig.from_state(given)
    if checkpoint_files.PARAMS in files:
        params = pickle.loads(files[checkpoint_files.PARAMS].tobytes())
        for key in ("env", "env_config", "evaluation_config"):
            setattr(config, key, params.get(key, getattr(config, key)))
    return config.get_evaluation_config_object()


def _env_section(env: Any, env_config: dict[str, Any]) -> dict[str, Any]:
    if isinstance(env, str) and _global_registry.contains(ENV_CREATOR, env):
        env = _global_registry.get(ENV_CREATOR, env)
    elif isinstance(env, str) and env in gym.registry.keys() - _KNOWN_EVERYWHERE:
        env = functools.partial(_make_registered, gym.spec(env))
    if not isinstance(env, str):
        recipe = base64.b64encode(cloudpickle.dumps((env, env_config))).decode()
        return {"id": f"{__name__}:make_env", "kwargs": {"recipe": recipe}}
    if ":" not in env and env not in gym.registry:
        raise InputError(
            f"The checkpoint's environment, {env}, is not registered. Name the module that "
            "registers it with --import MODULE."
        )
    return {"id": env, "kwargs": json.loads(json.dumps(env_config))}
