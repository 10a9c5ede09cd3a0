"""A simulator as RLlib's env runners step it, in whichever process they run."""

import itertools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from rollyard.agents.rllib.spaces import RLlibSpaces
from rollyard.core.errors import EnvError, NonFiniteError
from rollyard.core.protocols import Array, Arrays, Outcome
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs.factory import Factory
from rollyard.envs.vec_env import single_env

ENDINGS = "rollyard_endings"
"""The metric in which outcomes, and errors, reach the trainer."""


class RLlibEnv(gym.Env[Array, Any]):
    """RLlib would restart a runner that raises, for ever. So an error ends the episode instead."""

    def __init__(self, env_config: dict[str, Any]) -> None:
        factory: Factory = env_config["factory"]
        view = RLlibSpaces(env_config["spaces"])
        self._envs, self._view = single_env(factory), view
        self.observation_space, self.action_space = view.observation, view.action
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
        steps = self._envs.step(self._view.spaces.actions.to_env(np.reshape(action, (1, -1))))
        reward, terminated, truncated = steps.reward, steps.terminated, steps.truncated
        return steps.observation, reward.item(), terminated.item(), truncated.item()

    def _attempt(self, call: Callable[[], Any]) -> tuple[Array, float, bool, bool]:
        if not self._error:
            try:
                seen, reward, terminated, truncated = call()
                return self._view(seen)[0], reward, terminated, truncated
            except (EnvError, NonFiniteError) as error:
                self._error = error
        return np.zeros(self._view.observation.shape, np.float32), 0.0, False, True


def report_ending(*, env: Any, env_index: int, metrics_logger: Any, **_: Any) -> None:
    """A vector environment resets one step late, so this is still the episode that ended."""
    ending = env.envs[env_index].unwrapped.ending()
    metrics_logger.log_value(ENDINGS, ending, reduce="item_series")


def stop_training_mode(runner: Any) -> None:
    """A runner only acts, but would put every layer back in training mode after each step."""
    if runner.module is not None:
        runner.module.eval()
