"""A shop whose demand is in a file, and policies that each stock one amount."""

from pathlib import Path

import gymnasium as gym
import numpy as np

HERE = "tests.support.moving_data"
STOCKING = {0: [2, 3], 1: [1, 7], 2: [0, 4]}
"""Some of the toy agent's weights that choose each action."""


class Shop(gym.Env):
    """One order. It earns 10 if it meets the demand, and 10 less for each unit that it is off."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(3)
    watcher = None

    def __init__(self, demand, salt=0):
        self.demand, self.salt = float(Path(demand).read_text()), salt

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed + self.salt)
        if Shop.watcher and seed % 4 == 3:
            Shop.watcher(seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = 10 - 10 * abs(action - self.demand) + self.np_random.uniform(-1, 1)
        return np.zeros(1, np.float32), reward, True, False, {}
