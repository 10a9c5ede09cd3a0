"""Simulators that crash."""

import ctypes
import os
import resource
import signal
import sys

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
