"""RLlib's trainer, for which an update is one iteration of an RLlib `Algorithm`."""

import contextlib
import functools
import math
import numbers
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from ray import cloudpickle
from ray.rllib.core import COMPONENT_LEARNER, COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.utils import force_list
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    LEARNER_RESULTS,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)

from rollyard.agents.rllib import observation_filter
from rollyard.agents.rllib.algorithm_config import algorithm_config, refusing
from rollyard.agents.rllib.config import RLlibConfig
from rollyard.agents.rllib.env_runners import (
    ENDINGS,
    EnvRunnerExperience,
    RLlibEnv,
    report_ending,
    stop_training_mode,
)
from rollyard.agents.rllib.export import Exporter
from rollyard.agents.rllib.policy import GRAPH, GraphPolicy
from rollyard.agents.rllib.startup import ray_running
from rollyard.core.errors import NonFiniteError, RollyardError
from rollyard.core.protocols import Arrays, Pause, State
from rollyard.core.seeds import derive
from rollyard.envs.spaces import Spaces

_MODULE = "module."
# RLlib's own checkpoints leave these out: SAC's temperature, the KL penalties of PPO and APPO, and
# the step at which the target networks were last copied.
_LEARNER_VALUES = {
    "PPO": ("curr_kl_coeffs_per_module",),
    "APPO": ("curr_kl_coeffs_per_module", "_last_update_ts_by_mid"),
    "IMPALA": (),
    "DQN": ("last_update_ts_by_mid",),
    "SAC": ("curr_log_alpha", "last_update_ts_by_mid"),
}


class RLlibTrainer:
    def __init__(
        self, config: RLlibConfig, spaces: Spaces, experience: EnvRunnerExperience, seed: int
    ) -> None:
        self._config, self._spaces, self._experience = config, spaces, experience
        self._seed = seed
        self._exporter = Exporter(config, spaces)
        self._resources = contextlib.ExitStack()
        self._iterations = 0
        self._weights: Arrays | None = None

    def advance(self, pause: Pause) -> dict[str, float] | None:
        if pause():
            return None
        before, self._weights = _steps_sampled(self.algorithm), None
        try:
            result = self.algorithm.train()
            while _steps_sampled(self.algorithm) == before:  # this is no progress, and may stall
                result = self.algorithm.train()
        except RuntimeError as error:  # in which RLlib wraps whatever ends an environment's step
            raise error.__cause__ if isinstance(error.__cause__, RollyardError) else error from None
        self._iterations += 1
        endings = force_list(result.get(ENV_RUNNER_RESULTS, {}).get(ENDINGS))  # one is no list
        if faults := [ending for ending in endings if isinstance(ending, Exception)]:
            raise faults[0]
        self._experience.add(_steps_sampled(self.algorithm) - before, endings)
        self._finite_weights()  # or torch would fail when it next samples, and name no cause
        learned = result.get(LEARNER_RESULTS, {}).get(DEFAULT_MODULE_ID, {})
        means = {key: float(x) for key, x in learned.items() if isinstance(x, numbers.Real)}
        return {key: mean for key, mean in means.items() if math.isfinite(mean)}

    def policy(self) -> GraphPolicy:
        return GraphPolicy(self._spaces, self.weights())

    def weights(self) -> Arrays:
        if self._weights is None:
            module = self._finite_weights()
            seen = observation_filter.statistics_of(self.algorithm)
            self._weights = {
                GRAPH: self._exporter.export(module, seen, self._experience.observation),
                **{_MODULE + name: np.array(array) for name, array in module.items()},
                **observation_filter.as_weights(seen),
            }
        return self._weights

    def _finite_weights(self) -> Arrays:
        module = _module_weights(self.algorithm)
        if bad := [name for name, array in module.items() if not np.isfinite(array).all()]:
            raise NonFiniteError(
                f"RLlib's {bad[0]} became non-finite before step {self._experience.step:,}. "
                "Try a lower learning rate, and agent.normalize_observations."
            )
        return module

    def state(self) -> State:
        pickled = _pickled_state(self.algorithm, self._config.algorithm)
        return {"iterations": self._iterations, "pickle": pickled}

    def load(self, weights: Arrays, state: State | None) -> None:
        if state is None:
            _set_module_weights(self.algorithm, weights)
        else:
            self._iterations = state["iterations"]
            _load_pickled_state(self.algorithm, state["pickle"])
        observation_filter.restore(self.algorithm, weights)

    def prefill(self, episode: Arrays) -> None:
        """RLlib collects all of its own experience."""

    def close(self) -> None:
        self._resources.close()

    @functools.cached_property
    def algorithm(self) -> Any:
        """The `Algorithm`, which is built, with Ray, when it is first needed."""
        factory, workers = self._experience.factory, self._experience.workers
        config = algorithm_config(self._config)
        config.environment(RLlibEnv, env_config={"factory": factory, "spaces": self._spaces})
        config.env_runners(
            num_env_runners=workers.env_runners,
            num_envs_per_env_runner=factory.config.count // (workers.env_runners or 1),
        )
        config.learners(num_learners=workers.learners, num_gpus_per_learner=min(workers.gpus, 1))
        config.callbacks(on_episode_end=report_ending)
        # A resumed run must not play its first episodes again. RLlib multiplies the seed.
        config.debugging(seed=derive(self._seed, "rllib", self._iterations) % 1_000_000)
        self._resources.enter_context(ray_running(1 + workers.env_runners + 3 * workers.learners))
        with refusing(f"RLlib cannot build {self._config.algorithm}"):
            algorithm = config.build_algo()
        self._resources.callback(algorithm.stop)
        self._experience.require_same_environment(algorithm.env_runner_group)
        algorithm.env_runner_group.foreach_env_runner(stop_training_mode)
        return algorithm


def _steps_sampled(algorithm: Any) -> int:
    key = (ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME)
    return int(algorithm.metrics.peek(key, default=0))


def _module_weights(algorithm: Any) -> Arrays:
    """Return the module's weights, with its critics and target networks."""
    part = f"{COMPONENT_LEARNER}/{COMPONENT_RL_MODULE}"
    state = algorithm.learner_group.get_state(components=part, inference_only=False)
    arrays: Arrays = state[COMPONENT_LEARNER][COMPONENT_RL_MODULE][DEFAULT_MODULE_ID]
    return arrays


def _set_module_weights(algorithm: Any, weights: Arrays) -> None:
    module = {k.removeprefix(_MODULE): x for k, x in weights.items() if k.startswith(_MODULE)}
    learners = algorithm.learner_group
    learners.set_weights({DEFAULT_MODULE_ID: module})
    algorithm.env_runner_group.sync_weights(
        from_worker_or_learner_group=learners, inference_only=True
    )


def _pickled_state(algorithm: Any, name: str) -> bytes:
    """Return the whole training state, with the learner's values and the replay buffer."""
    replay = algorithm.local_replay_buffer
    values, *_ = _on_learners(algorithm, functools.partial(_learner_values, name))
    whole = (algorithm.get_state(), values, None if replay is None else replay.get_state())
    saved: bytes = cloudpickle.dumps(whole)
    return saved


def _load_pickled_state(algorithm: Any, saved: bytes) -> None:
    state, values, replay = pickle.loads(saved)
    algorithm.set_state(state)
    _on_learners(algorithm, functools.partial(_set_learner_values, values))
    if replay is not None:
        algorithm.local_replay_buffer.set_state(replay)
    counted = {NUM_ENV_STEPS_SAMPLED_LIFETIME: _steps_sampled(algorithm)}  # which exploration reads
    algorithm.env_runner_group.foreach_env_runner(lambda runner: runner.set_state(counted))


def _on_learners(algorithm: Any, function: Callable[[Any], Any]) -> list[Any]:
    results = list(algorithm.learner_group.foreach_learner(function))
    for result in results:
        if not result.ok:
            raise result.get()
    return [result.get() for result in results]


def _learner_values(algorithm: str, learner: Any) -> dict[str, float]:
    held = _LEARNER_VALUES[algorithm]
    if missing := [name for name in held if not hasattr(learner, name)]:
        raise RollyardError(
            f"RLlib's {algorithm} learner has no {missing[0]}, so a checkpoint would be "
            "incomplete. Install the release of Ray that the rllib extra names."
        )
    with torch.no_grad():
        return {name: float(getattr(learner, name)[DEFAULT_MODULE_ID]) for name in held}


def _set_learner_values(values: dict[str, float], learner: Any) -> None:
    for name, value in values.items():
        by_module = getattr(learner, name)
        if torch.is_tensor(by_module[DEFAULT_MODULE_ID]):  # an optimiser may hold this very one
            by_module[DEFAULT_MODULE_ID].data.fill_(value)
        else:
            by_module[DEFAULT_MODULE_ID] = int(value)
