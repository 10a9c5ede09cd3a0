"""Acting through RLlib's own connectors, one environment at a time, with their filters frozen."""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gs
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module import RLModule
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.policy import Policy
from ray.rllib.utils.policy import local_policy_inference

from rollyard.agents.rllib import checkpoint_files
from rollyard.core.errors import InputError
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.spaces import Space, Spaces

_LONG_AFTER_ANY_SCHEDULE = 10**12


class NewStackPolicy:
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
    def __init__(self, spaces: Spaces, config: Any, folder: Path) -> None:
        self._spaces = spaces
        self._policy = Policy.from_checkpoint(str(folder / checkpoint_files.OLD_POLICY))
        if any(
            config.model.get(key)
            for key in ("lstm_use_prev_reward", "attention_use_n_prev_rewards")
        ):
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
