"""A user's own environment. Tests copy this folder, and no pool has it installed."""

import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import gymnasium as gym
import numpy as np
from physics import slip


class Corridor(gym.Env):
    """While its `gate` answers `hold`, training crawls; the steps themselves stay the same."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, layout, gate=None):
        self.length, self.gate = int(Path(layout).read_text()), gate
        print(f"The corridor is {self.length} long.")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.order = b"go"
        if self.gate and seed is not None and seed % 4 == 0:
            self.order = build_opener(ProxyHandler({})).open(self.gate).read()
        self.x, self.age = 0.0, 0
        return np.float32([self.x]), {}

    def step(self, action):
        if self.order == b"hold":
            time.sleep(0.1)
        if self.order == b"raise":
            raise ValueError("the floor gave way")
        self.x += action - slip(self.np_random)
        self.age += 1
        return np.float32([self.x]), self.x / 10, self.x > self.length, self.age >= 10, {}
