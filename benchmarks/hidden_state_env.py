"""CartPole without its two velocities, which only a policy with memory can infer."""

from typing import Any

import gymnasium as gym
import numpy as np

SHOWN = np.array([1, 0, 1, 0], np.float32)


def make() -> gym.Env[Any, Any]:
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformObservation(env, lambda x: x * SHOWN, env.observation_space)
