"""Plays a checkpoint that RLlib itself wrote, as an agent that only acts.

Its policies act through RLlib's connectors, on one environment at a time and with frozen filters.
Opening a checkpoint runs its code. No entry point names this agent, so no stored config can lead
to its pickles.
"""

import base64
import contextlib
import functools
import importlib
import itertools
import json
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces as gs
from gymnasium.envs.registration import EnvSpec
from ray import cloudpickle
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module import RLModule
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.policy import Policy
from ray.rllib.utils.policy import local_policy_inference
from ray.tune.registry import ENV_CREATOR, _global_registry

from rollyard.agents.config import AgentConfig
from rollyard.agents.rllib import checkpoint_files
from rollyard.agents.rllib.algorithm_config import refusing
from rollyard.agents.rllib.spaces import require_plain_actions
from rollyard.core.errors import InputError
from rollyard.core.protocols import Array, Arrays, BatchPolicy
from rollyard.envs.portable.builder import search_working_directory
from rollyard.envs.spaces import Space, Spaces

_KNOWN_EVERYWHERE = frozenset(gym.registry)  # before any --import
_LONG_AFTER_ANY_SCHEDULE = 10**12


class CheckpointAgent(AgentConfig):
    """The agent of a checkpoint. Its weights are the checkpoint's files, by path."""

    imports: tuple[str, ...]

    def policy(self, spaces: Spaces, weights: Arrays) -> BatchPolicy:
        with self._opening(), tempfile.TemporaryDirectory() as folder:
            for name, content in weights.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content.tobytes())
            kind = OldStackPolicy if checkpoint_files.OLD_STATE in weights else NewStackPolicy
            return kind(spaces, _config(weights), Path(folder))

    def check(self, spaces: Spaces, env_count: int) -> None:
        require_plain_actions(spaces)

    def sections(self, weights: Arrays) -> dict[str, Any]:
        """Return the sections of a run's config with which the checkpoint would have evaluated."""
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


class NewStackPolicy:
    """The policy of a checkpoint from RLlib's new API stack, which has an `RLModule`."""

    is_unbatched = True

    def __init__(self, spaces: Spaces, config: Any, folder: Path) -> None:
        self._spaces = spaces
        self._module = RLModule.from_checkpoint(folder / checkpoint_files.NEW_MODULE)
        both = {INPUT_ENV_SINGLE_SPACES: (spaces.observation, spaces.action)}
        self._to_module = config.build_env_to_module_connector(spaces=both)
        self._to_env = config.build_module_to_env_connector(spaces=both)
        pipelines = (self._to_module, self._to_env)
        for name, pipeline in zip(checkpoint_files.NEW_CONNECTORS, pipelines, strict=True):
            if not (saved := next(folder.glob(f"**/{name}"), None)):
                raise InputError(f"The checkpoint is not whole: it lacks its {name}.")
            pipeline.restore_from_path(saved)
        for connector in self._to_module.connectors:
            connector._update_stats = False
            if getattr(connector, "n_prev_rewards", 0):
                raise _needs_rewards()
        _require_fit(self._to_module.observation_space, self._module.observation_space)
        _require_fit(spaces.action, self._module.action_space)

    def initial_state(self, batch: int) -> Arrays:
        return {"memory": np.array([{} for _ in range(batch)])}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        [memory], seen = state["memory"], self._spaces.first_of(observation)
        if memory:
            memory["episode"].add_env_step(seen, **memory["last"])
        else:
            spaces = {"observation_space": self._spaces.observation}
            memory["episode"] = SingleAgentEpisode(**spaces, action_space=self._spaces.action)
            memory["episode"].add_env_reset(seen)
        shared = {"rl_module": self._module, "episodes": [memory["episode"]], "shared_data": {}}
        shared["explore"] = not deterministic
        torch.manual_seed(rng.integers(2**31))
        exploring = functools.partial(self._module.forward_exploration, t=_LONG_AFTER_ANY_SCHEDULE)
        forward = self._module.forward_inference if deterministic else exploring
        out = self._to_env(batch=forward(self._to_module(batch={}, **shared)), **shared)
        action = out.pop(Columns.ACTIONS)
        for_env = np.asarray(out.pop(Columns.ACTIONS_FOR_ENV, action))
        extras = {key: value[0] for key, value in out.items()}
        memory["last"] = {"action": action[0], "reward": 0.0, "extra_model_outputs": extras}
        return self._spaces.actions.from_env(for_env), state


class OldStackPolicy:
    """The policy of a checkpoint from RLlib's old API stack, which has a `Policy`."""

    is_unbatched = True

    def __init__(self, spaces: Spaces, config: Any, folder: Path) -> None:
        self._spaces = spaces
        self._policy = Policy.from_checkpoint(str(folder / checkpoint_files.OLD_POLICY))
        if any(map(config.model.get, ("lstm_use_prev_reward", "attention_use_n_prev_rewards"))):
            raise _needs_rewards()
        trained = self._policy.observation_space
        _require_fit(spaces.observation, getattr(trained, "original_space", trained))
        _require_fit(spaces.action, self._policy.action_space)
        self._episodes = itertools.count()

    def initial_state(self, batch: int) -> Arrays:
        return {"episode": np.array([next(self._episodes) for _ in range(batch)])}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        torch.manual_seed(rng.integers(2**31))
        seen, policy = self._spaces.first_of(observation), self._policy
        [(action, *_)] = local_policy_inference(
            policy, str(*state["episode"]), "agent", seen, explore=not deterministic
        )
        return self._spaces.actions.from_env(np.asarray([action])), state


def _require_fit(given: Space, trained: Space) -> None:
    if gs.flatdim(given) != gs.flatdim(trained):
        raise InputError(f"The environment has {given}, but the checkpoint was made for {trained}.")


def _needs_rewards() -> InputError:
    return InputError(
        "The checkpoint's policy reads its last rewards, which Rollyard does not pass."
    )


def make_env(recipe: str, **changes: Any) -> gym.Env[Any, Any]:
    """Make an environment that exists only as a pickle in its checkpoint."""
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
    """Return the checkpoint's `AlgorithmConfig`, with `evaluation_config` merged in."""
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
