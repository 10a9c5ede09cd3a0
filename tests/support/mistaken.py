"""Environments with the mistakes that people make. A comment marks the line to be named."""

import argparse

import gymnasium as gym
import numpy as np


class Sound(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, reward=1.0, terminated=False):
        self.reward, self.terminated = reward, np.array(terminated)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), self.reward, self.terminated, False, {}  # values


class FourValues(Sound):
    def step(self, action):
        observation, reward, done, _, info = super().step(action)
        return observation, reward, done, info  # four


class InfoTooEarly(Sound):
    def step(self, action):
        return np.zeros(2, np.float32), 1.0, False, {"lives": 3}, {}  # info fourth


class OldBatch(gym.vector.VectorEnv):
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
    single_observation_space, single_action_space = Sound.observation_space, Sound.action_space

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, **_):
        return np.zeros((1, 2), np.float32), {}

    def step(self, actions):
        return np.zeros((1, 2), np.float32), [1.0], [False], [{}]  # four in a batch


def asserts():
    assert not Sound.action_space  # bare


class NoReturn(Sound):
    def step(self, action):  # no return
        pass


class NoSeed(Sound):
    def reset(self):  # no seed
        return np.zeros(2, np.float32)


class NoInfo(Sound):
    def __init__(self, size):
        self.observation_space = gym.spaces.Box(0, 1, (size,), np.float32)

    def reset(self, **_):
        return self.observation_space.low  # no info


class OldWrapper(gym.Wrapper):
    def step(self, action):
        observation, reward, done, info = self.env.step(action)  # takes four
        return observation, reward, done, info


class OwnFault(Sound):
    def step(self, action):
        reward = np.ones(2)
        first, second, third = reward
        return first, second, third


class Computed(Sound):
    def score(self):
        return np.ones(2)  # computed

    def step(self, action):
        reward = self.score()
        return np.zeros(2, np.float32), reward, False, False, {}


def with_a_gradient():
    import torch

    return Sound(torch.ones((), requires_grad=True))


class NoActions(gym.Env):  # no space
    observation_space = Sound.observation_space


class CountedActions(Sound):
    def __init__(self):
        self.action_space = 3  # a count


class OldSpace(Sound):
    def __init__(self):
        self.action_space = type("Discrete", (), {"__module__": "gym.spaces.discrete"})()  # old


class OldEnv(type("Env", (), {"__module__": "gym.core"})):  # old class
    pass


def imports_gym():
    import gym  # import

    return gym.Env()


class Parses(Sound):
    def __init__(self, in_reset=False):
        super().__init__()
        if not in_reset:
            self.reset()

    def reset(self, **_):
        argparse.ArgumentParser().parse_args()  # parses


class PastTheEnd(Sound):
    observation_space = gym.spaces.Discrete(3000)

    def reset(self, **_):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, 0.0, self.time == 3000, False, {}


class SeesATensor(Sound):
    def step(self, action):
        import torch

        return torch.zeros(2, requires_grad=True), 0.0, False, False, {}
