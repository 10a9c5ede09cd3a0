"""An algorithm's whole training state, with the parts that RLlib's own checkpoints leave out."""

import functools
import pickle
from typing import Any

import torch
from ray import cloudpickle
from ray.rllib.core import COMPONENT_LEARNER, COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME

from rollyard.core.protocols import Arrays

# SAC's temperature, the KL penalties of PPO and APPO, and when targets were last copied.
_OF_A_LEARNER = ("curr_log_alpha", "curr_kl_coeffs_per_module", "last_update_ts_by_mid")


def steps_of(algorithm: Any) -> int:
    key = (ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME)
    return int(algorithm.metrics.peek(key, default=0))


def module_of(algorithm: Any) -> Arrays:
    """With critics and target networks."""
    part = f"{COMPONENT_LEARNER}/{COMPONENT_RL_MODULE}"
    state = algorithm.learner_group.get_state(components=part, inference_only=False)
    arrays: Arrays = state[COMPONENT_LEARNER][COMPONENT_RL_MODULE][DEFAULT_MODULE_ID]
    return arrays


def start_from(algorithm: Any, module: Arrays) -> None:
    learners = algorithm.learner_group
    learners.set_weights({DEFAULT_MODULE_ID: module})
    algorithm.env_runner_group.sync_weights(
        from_worker_or_learner_group=learners, inference_only=True
    )


def save(algorithm: Any) -> bytes:
    replay = algorithm.local_replay_buffer
    first, *_ = algorithm.learner_group.foreach_learner(_values_of)
    whole = (algorithm.get_state(), first.get(), None if replay is None else replay.get_state())
    saved: bytes = cloudpickle.dumps(whole)
    return saved


def load(algorithm: Any, saved: bytes) -> None:
    state, values, replay = pickle.loads(saved)
    algorithm.set_state(state)
    for result in algorithm.learner_group.foreach_learner(functools.partial(_set_values, values)):
        if not result.ok:
            raise result.get()
    if replay is not None:
        algorithm.local_replay_buffer.set_state(replay)
    counted = {NUM_ENV_STEPS_SAMPLED_LIFETIME: steps_of(algorithm)}  # which exploration reads
    algorithm.env_runner_group.foreach_env_runner(lambda runner: runner.set_state(counted))


def _values_of(learner: Any) -> dict[str, float]:
    held = [name for name in _OF_A_LEARNER if hasattr(learner, name)]
    with torch.no_grad():
        return {name: float(getattr(learner, name)[DEFAULT_MODULE_ID]) for name in held}


def _set_values(values: dict[str, float], learner: Any) -> None:
    for name, value in values.items():
        by_module = getattr(learner, name)
        if torch.is_tensor(by_module[DEFAULT_MODULE_ID]):  # an optimiser may hold this very one
            by_module[DEFAULT_MODULE_ID].data.fill_(value)
        else:
            by_module[DEFAULT_MODULE_ID] = int(value)
