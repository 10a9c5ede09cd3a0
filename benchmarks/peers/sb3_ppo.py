"""A bare Stable-Baselines3 script: sb3_ppo.py WARM_UP_UPDATES TIMED_UPDATES [WORK THREADS]"""

import json
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

sys.path.append(str(Path(__file__).parents[1]))
from pictures_env import Pictures


class BatchedCartPole(VecEnv):
    """The thinnest adapter: it passes reset steps on, and no last observations."""

    def __init__(self, count):
        self.envs = envs = gym.make_vec("CartPole-v1", count, "vector_entry_point")
        self.infos = [{} for _ in range(count)]
        super().__init__(count, envs.single_observation_space, envs.single_action_space)

    def reset(self):
        return self.envs.reset(seed=0)[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observation, reward, terminated, truncated, _ = self.envs.step(self.actions)
        return observation, reward, np.logical_or(terminated, truncated), self.infos

    def get_attr(self, attr_name, indices=None):
        return [None] * self.num_envs

    close = env_is_wrapped = env_method = set_attr = None


WIDE = {"n_steps": 32, "batch_size": 2048, "n_epochs": 2}
WORK = {
    "small": lambda: ("MlpPolicy", make_vec_env("CartPole-v1", 8, seed=0), {"n_steps": 256}),
    "wide": lambda: ("MlpPolicy", make_vec_env("CartPole-v1", 256, seed=0), WIDE),
    "batched": lambda: ("MlpPolicy", BatchedCartPole(256), WIDE),
    "recurrent": lambda: (
        "MlpLstmPolicy",
        make_vec_env("CartPole-v1", 8, seed=0),
        {"n_steps": 256, "batch_size": 64, "policy_kwargs": {"lstm_hidden_size": 64}},
    ),
    "pictures": lambda: (
        "CnnPolicy",
        make_vec_env(Pictures, 8, seed=0),
        {"n_steps": 128, "batch_size": 256, "n_epochs": 4},
    ),
}

warm_up, updates = map(int, sys.argv[1:3])
work, threads = sys.argv[3:] or ("small", "1")
torch.set_num_threads(int(threads))
policy, envs, settings = WORK[work]()
model = (RecurrentPPO if work == "recurrent" else PPO)(
    policy, envs, seed=0, device="cpu", **settings
)
per_update = envs.num_envs * model.n_steps


def gradient_steps() -> int:
    return max((int(state["step"]) for state in model.policy.optimizer.state.values()), default=0)


model.learn(warm_up * per_update)
start, before = time.perf_counter(), gradient_steps()
model.learn(updates * per_update)
seconds, taken = time.perf_counter() - start, gradient_steps() - before
print(json.dumps({"steps": model.num_timesteps, "seconds": seconds, "gradient_steps": taken}))
