"""Environments whose values have awkward scales. The best return is 10, and chance gives 5."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces as gs
from gymnasium import wrappers

HERE = "tests.support.scales"


class Cue(gym.Env):
    """Ten steps, and 1 for each action that repeats the cue."""

    observation_space = gs.Box(0, 1, (2,), np.float32)
    action_space = gs.Discrete(2)

    def observe(self):
        return np.eye(2, dtype=np.float32)[self.cue]

    def pay(self, action):
        return float(action == self.cue)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, int(self.np_random.integers(2))
        return self.observe(), {}

    def step(self, action):
        reward = self.pay(action)
        self.t, self.cue = self.t + 1, int(self.np_random.integers(2))
        return self.observe(), reward, self.t == 10, False, {}


class PriceTable(Cue):
    observation_space = gs.Box(-1e6, 1e6, (8, 10, 4), np.float32)

    def observe(self):
        table = np.zeros((8, 10, 4), np.float32)
        table[..., 0] = 2 * self.cue - 1
        return table


class Hertz(Cue):
    action_space = gs.Box(2.4e9, 2.5e9, (1,), np.float64)

    def pay(self, action):
        return 1 - abs((action[0] - 2.4e9) / 1e8 - self.cue)


class Glitch(Cue):
    """One reading of 1e9 in the whole process."""

    frames = 0

    def observe(self):
        Glitch.frames += 1
        return super().observe() + (1e9 if Glitch.frames == 400 else 0)


class Gauge(Cue):
    """Its readings and rewards lie far beyond the clips of CleanRL's scripts."""

    observation_space = gs.Box(0, 1000, (2,), np.float32)

    def observe(self):
        return 500 + 100 * super().observe()

    def pay(self, action):
        return 100 * super().pay(action)


class Counting(gym.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"steps": 1}


class Halving(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward / 2, *rest


class ClippedNormalizer(wrappers.NormalizeObservation):
    def observation(self, observation):
        return super().observation(observation).clip(-5, 5)


def cleanrl():
    env = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(Gauge()))
    env = wrappers.NormalizeObservation(env)
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    env = wrappers.NormalizeReward(env, gamma=0.99)
    return wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))


def by_threshold(observation):
    """The best controller of a Gauge, if it sees the raw readings."""
    return int(observation[1] > 550)


def squashed():
    env = wrappers.NormalizeObservation(Gauge())
    return wrappers.TransformObservation(env, np.tanh, env.observation_space)
