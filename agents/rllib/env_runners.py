"""The environment that RLlib's env runners step, and the count of what they have collected."""

import itertools
import math
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from rollyard.agents.capabilities import Workers
from rollyard.agents.rllib.spaces import RLlibSpaces
from rollyard.core.errors import EnvError, NonFiniteError
from rollyard.core.protocols import Array, Arrays, Outcome, State
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs import input_paths
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.fingerprint import code_fingerprint
from rollyard.envs.observations import concatenate
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import open_vec_env, single_env

ENDINGS = "rollyard_endings"
"""The metric in which outcomes, and errors, reach the trainer."""


class RLlibEnv(gym.Env[Array, Any]):
    """A run's environment in RLlib's spaces.

    RLlib would restart a runner that raises, for ever. So an error ends the episode instead, and
    is reported in place of its outcome.
    """

    def __init__(self, env_config: dict[str, Any]) -> None:
        factory: Factory = env_config["factory"]
        rllib = RLlibSpaces(env_config["spaces"])
        self._envs, self._rllib = single_env(factory), rllib
        self.observation_space, self.action_space = rllib.observation, rllib.action
        self._stream, self._episodes = 0, itertools.count()
        self._error: EnvError | NonFiniteError | None = None

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        """RLlib gives each environment a seed of its own, once."""
        self._stream = self._stream if seed is None else seed
        own = episode_seed(self._stream, Purpose.TRAIN, next(self._episodes))
        return self._attempt(lambda: (self._envs.reset([own]), 0.0, False, False))[0], {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        return *self._attempt(lambda: self._step(action)), {}

    def ending(self) -> Outcome | Exception:
        return self._error or self._envs.outcomes()[0]

    def close(self) -> None:
        self._envs.close()

    def _step(self, action: Any) -> tuple[Arrays, float, bool, bool]:
        steps = self._envs.step(self._rllib.spaces.actions.to_env(np.reshape(action, (1, -1))))
        reward, terminated, truncated = steps.reward, steps.terminated, steps.truncated
        return steps.observation, reward.item(), terminated.item(), truncated.item()

    def _attempt(self, call: Callable[[], Any]) -> tuple[Array, float, bool, bool]:
        if not self._error:
            try:
                seen, reward, terminated, truncated = call()
                return self._rllib(seen)[0], reward, terminated, truncated
            except (EnvError, NonFiniteError) as error:
                self._error = error
        return np.zeros(self._rllib.observation.shape, np.float32), 0.0, False, True


def report_ending(*, env: Any, env_index: int, metrics_logger: Any, **_: Any) -> None:
    """Log an episode's outcome. RLlib resets one step late, so the environment still has it."""
    ending = env.envs[env_index].unwrapped.ending()
    metrics_logger.log_value(ENDINGS, ending, reduce="item_series")


def stop_training_mode(runner: Any) -> None:
    """Put a runner's module in eval mode, or RLlib would switch every layer at each step."""
    if runner.module is not None:
        runner.module.eval()


class EnvRunnerExperience:
    """The `ExperienceSource` of an RLlib run. It counts steps and episodes, and steps nothing."""

    goal = (math.inf, math.inf)  # an RLlib iteration cannot pause at a goal

    def __init__(self, env: EnvConfig, spaces: Spaces, step: int, workers: Workers) -> None:
        self.factory = replace(Factory.of(env, spaces.version), normalized_rewards=True)
        self.workers = workers
        self.step, self.episodes = step, 0
        self._outcomes: list[Outcome] = []
        with open_vec_env(self.factory, 1) as envs:
            envs.spaces.require_same(spaces, "the run")
            seeds = (episode_seed(0, Purpose.TRAIN, "probe", index) for index in range(8))
            firsts = [envs.reset([seed]) for seed in seeds]
            accesses = envs.accesses()
        self.observation: Arrays = concatenate(firsts)
        self._files = input_paths.absolute_checksums(accesses["read"].keys() - accesses["recent"])

    def require_same_environment(self, group: Any) -> None:
        """Check that remote env runners have the same code and input files as this process."""
        if not self.workers.env_runners:
            return
        factory, files, code = self.factory, self._files, code_fingerprint(self.factory)
        is_pickled = any(name.startswith("__main__:") for name in code)

        def checksums(_runner: Any) -> tuple[str, dict[str, str]]:
            own = {} if is_pickled else code_fingerprint(factory)
            return socket.gethostname(), own | input_paths.absolute_checksums(files)

        for host, found in group.foreach_env_runner(checksums, local_env_runner=False):
            input_paths.require_same_files(code | files, found, f"On the Ray node {host}: ")

    def add(self, steps: int, outcomes: list[Outcome]) -> None:
        self.step += steps * self.factory.config.action_repeat
        self.episodes += len(outcomes)
        self._outcomes += outcomes

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def state(self) -> State:
        return {"step": self.step, "episodes": self.episodes}

    def load(self, state: State, on_step: Callable[[], None]) -> set[str]:
        self.step, self.episodes = state["step"], state["episodes"]
        return set()
