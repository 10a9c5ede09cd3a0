"""A simulator that only another interpreter has installed. It is built from two YAML files."""

import ctypes
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import yaml
from gymnasium import spaces

assert not any(map(importlib.util.find_spec, ["rollyard", "pydantic", "prefect"]))


class Network(gym.Env):
    """Hosts break at random, and an action repairs one."""

    def __init__(self, rules, laydown, helper=False):
        self.rules = yaml.safe_load(Path(rules).read_text())
        self.hosts = yaml.safe_load(Path(laydown).read_text())["hosts"]
        load = spaces.Box(0, 1, (2, 2), np.float32)
        self.observation_space = spaces.Dict(load=load, up=spaces.MultiBinary(len(self.hosts)))
        self.action_space = spaces.Discrete(len(self.hosts))
        if helper:
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        print("The network is up.", repr(sys.stdin.read()))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if options:  # in native code that keeps the interpreter's lock, as its parent dies
            ctypes.PyDLL(None).system(f"kill -9 {os.getppid()}; sleep 600".encode())
        self.up, self.age = np.ones(len(self.hosts), np.int8), 0
        return self.observe(), {"simulation": self}

    def step(self, action):
        self.up[self.np_random.random(len(self.up)) < self.rules["breakage"]] = 0
        self.up[action] = 1
        self.age += 1
        info = {"down": np.sum(self.up == 0), "agents": [object(), lambda: None]}
        reward = np.float32(self.up.mean() - 0.9)
        return self.observe(), reward, self.up.sum() == 1, self.age == self.rules["length"], info

    def observe(self):
        return {"load": self.np_random.random((2, 2), np.float32), "up": self.up, "note": self}
