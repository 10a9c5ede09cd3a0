"""Environments in which something goes wrong only now and then."""

import gymnasium as gym
import numpy as np

from rollyard.core.seeds import Purpose, episode_seed, purpose_of

HERE = "tests.support.rare_events"


def idle(observation):
    return 0


class RareDisaster(gym.Env):
    """Ten steps. Action 0 pays nothing; action 1 pays 0.01, and once in 2,000 times -1,000."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.age = seed, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        ends = self.age == 10
        return np.zeros(1, np.float32), self.pay(action), ends, False, self.info() if ends else {}

    def pay(self, action):
        if action == 0:
            return 0.0
        return -1000.0 if self.np_random.random() < 0.0005 else 0.01

    def info(self):
        return {}


class StagedDisaster(RareDisaster):
    """The disaster strikes only `during` one step of a run of seed 0, or in the gate."""

    during_gate = False

    def __init__(self, during=None):
        self.during = during

    def pay(self, action):
        purpose = purpose_of(self.seed)
        is_prefill = self.seed == episode_seed(0, Purpose.TRAIN, "prefill", 0)
        strikes = self.during == ("prefill" if is_prefill else purpose.name.lower())
        strikes = strikes or (purpose == Purpose.GATE and StagedDisaster.during_gate)
        return -1000.0 if strikes and self.age == 1 else 0.01 * action


class Crashes(RareDisaster):
    def __init__(self, rate):
        self.rate = rate

    def pay(self, action):
        return 0.0

    def info(self):
        return {"crashes": self.np_random.random() < self.rate}


class SparseInfo(Crashes):
    """It reports a success only if there is one, and one cost in five is infinite."""

    def __init__(self):
        pass

    def info(self):
        luck = self.np_random.random()
        return {"cost": np.inf if luck > 0.8 else 1.0} | ({"success": True} if luck < 0.1 else {})
