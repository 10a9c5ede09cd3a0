"""A simulator that can share a process, and others that cannot."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Camera(gym.Env):
    """Draws its pictures into one buffer, and reports its process."""

    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (40, 40, 3), np.uint8), depth=spaces.Box(0, 1, (900,))
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.picture = np.zeros((40, 40, 3), np.uint8)
        return self.step(0)[0], {}

    def step(self, action):
        self.picture[:] = self.np_random.integers(256, size=self.picture.shape)
        seen = {"picture": self.picture, "depth": self.np_random.random(900, np.float32)}
        return seen, float(action), self.np_random.random() < 0.1, False, {"process": os.getpid()}


class SeedsNumPy(Camera):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)


class OnePerProcess(Camera):
    def __init__(self):
        if os.environ.get("LICENCE_IS_HELD"):
            raise RuntimeError("the licence is in use")
        os.environ["LICENCE_IS_HELD"] = "yes"


class World:
    resets = 0


WORLD = World()


class CountsInItsClass(Camera):
    def __init__(self, counter=None):
        self.counter = counter or type(self)

    def reset(self, *, seed=None, options=None):
        self.counter.resets = getattr(self.counter, "resets", 0) + 1
        return super().reset(seed=seed)


def counts_in_an_object():
    return CountsInItsClass(WORLD)


class SharesHiddenState(Camera):
    """The state shows only in later episodes, and a mask has to be obeyed to get there."""

    episodes = 0

    def action_masks(self):
        return [False, True]

    def reset(self, *, seed=None, options=None):
        os.environ["LAST_SEED"], self.episodes = str(seed), self.episodes + 1
        return super().reset(seed=seed)

    def step(self, action):
        seen, _, *rest = super().step(action)
        return seen, float(os.environ["LAST_SEED"]) * (self.episodes > 3), *rest


class Masked(Camera):
    def action_masks(self):
        return [True, False]

    def step(self, action):
        assert action == 0
        return super().step(action)


class Waits(Camera):
    def step(self, action):
        time.sleep(0.001)
        return super().step(action)[0], 0.0, False, False, {}
