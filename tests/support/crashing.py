"""Simulators that crash, and simulators that cannot share a process."""

import ctypes
import os
import resource
import signal
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.support.batched import Ladder


class Crashing(Ladder):
    """Crashes at its process's Nth step of training's seeds, or in each episode of one seed."""

    steps = 0

    def __init__(self, how="os._exit", every=None, seed=None):
        self.how, self.every, self.fatal_seed = how, every, seed

    def reset(self, *, seed=None, options=None):
        self.seed = seed
        return super().reset(seed=seed)

    def step(self, action):
        Crashing.steps += self.seed % 4 == 0
        if Crashing.steps == self.every or (self.seed == self.fatal_seed and self.age == 1):
            if self.how == "segfault":
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                ctypes.string_at(0)
            if self.how == "native exit":
                ctypes.CDLL(None).exit(7)
            if self.how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            sys.exit(7) if self.how == "sys.exit" else os._exit(7)
        return super().step(action)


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


class CountsInItsClass(Camera):
    resets = 0

    def reset(self, *, seed=None, options=None):
        CountsInItsClass.resets += 1
        return super().reset(seed=seed)


class SharesHiddenState(Camera):
    """As a native library with global variables does."""

    def reset(self, *, seed=None, options=None):
        os.environ["LAST_SEED"] = str(seed)
        return super().reset(seed=seed)

    def step(self, action):
        seen, _, *rest = super().step(action)
        return seen, float(os.environ["LAST_SEED"]), *rest


class Waits(Camera):
    def step(self, action):
        time.sleep(0.001)
        return super().step(action)[0], 0.0, False, False, {}
