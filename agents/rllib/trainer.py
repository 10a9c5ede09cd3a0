"""One of RLlib's iterations is one update. Its algorithm is built when it is first needed."""

import contextlib
import functools
import math
import numbers
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils import force_list
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS

from rollyard.agents.rllib import observation_filter, runtime, states
from rollyard.agents.rllib.adapter import ENDINGS, RLlibEnv, report_ending, stop_training_mode
from rollyard.agents.rllib.algorithm_config import algorithm_config, refusing
from rollyard.agents.rllib.config import RLlibConfig
from rollyard.agents.rllib.export import Exporter
from rollyard.agents.rllib.policy import GRAPH, GraphPolicy
from rollyard.agents.rllib.runners import Runners
from rollyard.core.errors import NonFiniteError, RollyardError
from rollyard.core.protocols import Arrays, Pause, State
from rollyard.core.seeds import derive
from rollyard.envs.spaces import Spaces

_MODULE = "module."


class RLlibTrainer:
    def __init__(self, config: RLlibConfig, spaces: Spaces, runners: Runners, seed: int) -> None:
        self._config, self._spaces, self._runners = config, spaces, runners
        self._seed = seed
        self._exporter = Exporter(config, spaces)
        self._resources = contextlib.ExitStack()
        self._iterations = 0
        self._weights: Arrays | None = None

    def advance(self, pause: Pause) -> dict[str, float] | None:
        if pause():
            return None
        before, self._weights = states.steps_of(self.algorithm), None
        try:
            result = self.algorithm.train()
            while states.steps_of(self.algorithm) == before:  # this is no progress, and may stall
                result = self.algorithm.train()
        except RuntimeError as error:  # in which RLlib wraps whatever ends an environment's step
            raise error.__cause__ if isinstance(error.__cause__, RollyardError) else error from None
        self._iterations += 1
        endings = force_list(result.get(ENV_RUNNER_RESULTS, {}).get(ENDINGS))  # one comes bare
        if faults := [ending for ending in endings if isinstance(ending, Exception)]:
            raise faults[0]
        self._runners.add(states.steps_of(self.algorithm) - before, endings)
        learned = result.get(LEARNER_RESULTS, {}).get(DEFAULT_MODULE_ID, {})
        means = {key: float(x) for key, x in learned.items() if isinstance(x, numbers.Real)}
        return {key: mean for key, mean in means.items() if math.isfinite(mean)}

    def policy(self) -> GraphPolicy:
        return GraphPolicy(self._spaces, self.weights())

    def weights(self) -> Arrays:
        if self._weights is None:
            module, seen = (
                states.module_of(self.algorithm),
                observation_filter.statistics_of(self.algorithm),
            )
            if bad := [name for name, array in module.items() if not np.isfinite(array).all()]:
                raise NonFiniteError(
                    f"RLlib's {bad[0]} became non-finite before step {self._runners.step:,}. Try "
                    "a lower learning rate, and agent.normalize_observations."
                )
            self._weights = {
                GRAPH: self._exporter.export(module, seen, self._runners.observation),
                **{_MODULE + name: np.array(array) for name, array in module.items()},
                **observation_filter.as_weights(seen),
            }
        return self._weights

    def state(self) -> State:
        return {"iterations": self._iterations, "pickle": states.save(self.algorithm)}

    def load(self, weights: Arrays, state: State | None) -> None:
        if state is None:
            named = (name for name in weights if name.startswith(_MODULE))
            states.start_from(self.algorithm, {n.removeprefix(_MODULE): weights[n] for n in named})
        else:
            self._iterations = state["iterations"]
            states.load(self.algorithm, state["pickle"])
        observation_filter.restore(self.algorithm, weights)

    def prefill(self, episode: Arrays) -> None:
        """RLlib collects all of its own experience."""

    def close(self) -> None:
        self._resources.close()

    @functools.cached_property
    def algorithm(self) -> Any:
        factory, workers = self._runners.factory, self._runners.workers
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
        self._resources.enter_context(
            runtime.running(1 + workers.env_runners + 3 * workers.learners)
        )
        with refusing(f"RLlib cannot build {self._config.algorithm}"):
            algorithm = config.build_algo()
        self._resources.callback(algorithm.stop)
        self._runners.require_same_environment(algorithm.env_runner_group)
        algorithm.env_runner_group.foreach_env_runner(stop_training_mode)
        return algorithm
