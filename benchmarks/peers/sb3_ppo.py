"""A bare Stable-Baselines3 script: sb3_ppo.py WARM_UP_UPDATES TIMED_UPDATES"""

import json
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

warm_up, updates = map(int, sys.argv[1:])
torch.set_num_threads(1)
model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 8, seed=0), n_steps=256, seed=0, device="cpu")


def gradient_steps() -> int:
    return max((int(state["step"]) for state in model.policy.optimizer.state.values()), default=0)


model.learn(warm_up * 2048)
start, before = time.perf_counter(), gradient_steps()
model.learn(updates * 2048)
seconds, taken = time.perf_counter() - start, gradient_steps() - before
print(json.dumps({"steps": model.num_timesteps, "seconds": seconds, "gradient_steps": taken}))
