"""A rollout's environment in Gymnasium's own terms, where those can say what it was."""

import contextlib
import copy
import json
import logging
import warnings
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from rollyard.core.credentials import holders
from rollyard.core.errors import Interrupted
from rollyard.envs import variables
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.portable.lookup import Env
from rollyard.tasks.exports.saved_rollouts import Recording

logger = logging.getLogger(__name__)


def env_spec(recording: Recording) -> EnvSpec | None:
    """A rollout may have changed its run's environment, so the spec has to repeat an episode."""
    config = recording.run.config.evaluation_env
    try:
        written = _spec(config).to_json()
        if any(holders(json.loads(written))):
            raise ValueError("the environment's arguments hold a password or token")
        spec = EnvSpec.from_json(written)
        with warnings.catch_warnings(action="ignore"), contextlib.closing(gym.make(spec)) as env:
            _replay(env, recording)
    except Interrupted:
        raise
    except Exception as error:  # whatever the user's code raises, the episodes are worth having
        reason = variables.redact(str(error).removesuffix(".") or repr(error), config)
        logger.info("The dataset will not offer recover_environment(): %s.", reason)
        return None
    return spec


def _spec(config: EnvConfig) -> EnvSpec:
    if config.action_repeat > 1:
        raise ValueError("Gymnasium has no env.action_repeat")
    if "${env:" in config.model_dump_json(include={"kwargs", "wrappers"}):
        raise ValueError("the values of ${env:NAME} are never stored")
    if not (recipe := Factory.of(config).recipe):
        raise ValueError("the environment needs its env.python")
    if isinstance(recipe.maker, EnvSpec):
        spec = recipe.maker
    elif ":" in config.id:
        spec = EnvSpec(config.id.rpartition(":")[2], config.id, order_enforce=False)
    else:
        raise ValueError(f"Gymnasium does not know {config.id}")
    wrappers = (WrapperSpec(w.id.rpartition(":")[2], w.id, w.kwargs) for w in config.wrappers)
    return replace(
        spec,
        kwargs=spec.kwargs | config.kwargs,
        max_episode_steps=config.time_limit or spec.max_episode_steps,
        disable_env_checker=True,
        additional_wrappers=(*spec.additional_wrappers, *wrappers),
    )


def _replay(env: Env, recording: Recording) -> None:
    (seed, steps), spaces = next(recording.episodes()), recording.spaces
    told: Any = {"options": {"task": int(steps["task"])}} if "task" in steps else {}
    first, _ = copy.deepcopy(env.reset(seed=seed, **told))  # it may reuse its buffers
    seen, reward, terminated, truncated, _ = zip(
        *(copy.deepcopy(env.step(action)) for action in steps["action"]), strict=True
    )
    found = {leaf.name: leaf.read([first, *seen]) for leaf in spaces.leaves}
    found |= {"reward": np.ravel(reward), "terminated": np.array(terminated)}
    if not recording.rollout.manifest.score.capped:
        found["truncated"] = np.array(truncated)
    if not all(np.allclose(x, steps[name], atol=1e-5) for name, x in found.items()):
        raise ValueError("the run's environment does not repeat the rollout's first episode")
