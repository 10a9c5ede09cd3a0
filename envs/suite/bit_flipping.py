"""Bit flipping, from Hindsight Experience Replay (Andrychowicz et al., 2017)."""

from typing import Any

import gymnasium as gym
import numpy as np

from rollyard.core.protocols import Array, Arrays

_ID = "BitFlipping-v0"


def register() -> None:
    if _ID not in gym.registry:
        gym.register(_ID, f"{__name__}:BitFlipping")


class BitFlipping(gym.Env[Arrays, int]):
    """Flip one bit in each step, to reach a random goal within `n_bits` steps.

    A step pays -1 unless it reaches the goal, which random play almost never does.
    """

    def __init__(self, n_bits: int = 15) -> None:
        bits = gym.spaces.MultiBinary(n_bits)
        self.observation_space = gym.spaces.Dict(achieved_goal=bits, desired_goal=bits)
        self.action_space = gym.spaces.Discrete(n_bits)
        self._n_bits = n_bits

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, dict[str, Any]]:
        super().reset(seed=seed)
        self._bits, self._goal = np.zeros((2, self._n_bits), np.int8)
        while (self._bits == self._goal).all():
            self._bits, self._goal = self.np_random.integers(
                2, size=(2, self._n_bits), dtype=np.int8
            )
        self._steps = 0
        return self._observation(), {}

    def step(self, action: int) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        self._bits[action] ^= 1
        self._steps += 1
        reward = float(self.compute_reward(self._bits, self._goal, {}))
        info = {"is_success": reward == 0}
        return self._observation(), reward, reward == 0, self._steps == self._n_bits, info

    def compute_reward(self, achieved_goal: Array, desired_goal: Array, info: Any) -> Array:
        return self.compute_terminated(achieved_goal, desired_goal, info) - np.float32(1)

    def compute_terminated(self, achieved_goal: Array, desired_goal: Array, info: Any) -> Array:
        return np.asarray(np.all(achieved_goal == desired_goal, axis=-1))

    def _observation(self) -> Arrays:
        return {"achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}
