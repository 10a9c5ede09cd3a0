"""SBX, Stable-Baselines3 on JAX: sbx_ppo.py WARM_UP_UPDATES TIMED_UPDATES"""

import json
import sys
import time

from sbx import PPO
from stable_baselines3.common.env_util import make_vec_env

warm_up, updates = map(int, sys.argv[1:])
env = make_vec_env("CartPole-v1", 8, seed=0)
model = PPO("MlpPolicy", env, n_steps=256, seed=0, policy_kwargs={"net_arch": [64, 64]})

model.learn(warm_up * 2048)
start, before = time.perf_counter(), int(model.policy.actor_state.step)
model.learn(updates * 2048)
taken = int(model.policy.actor_state.step) - before
seconds = time.perf_counter() - start
print(json.dumps({"steps": model.num_timesteps, "seconds": seconds, "gradient_steps": taken}))
