"""An environment that costs nothing, and shows stacks of four 84x84 pictures."""

from typing import Any

import gymnasium as gym
import numpy as np


class Pictures(gym.Env[Any, Any]):
    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.pictures = self.np_random.integers(256, size=(8, 4, 84, 84), dtype=np.uint8)
        self.steps = 0
        return self.pictures[0], {}

    def step(self, action: Any) -> Any:
        self.steps += 1
        reward = float(action == self.steps % 4)
        return self.pictures[self.steps % 8], reward, self.steps == 200, False, {}
