"""Stable-Baselines3's SAC, or SBX's.

sac.py sb3|sbx ENV WIDTH BATCH BURST THREADS STEPS [TARGET SECONDS]

With a target, it stops at the first evaluation that reaches that return, or comes after SECONDS.
"""

import importlib
import json
import sys
import time

import gymnasium as gym
import torch
from stable_baselines3.common.evaluation import evaluate_policy

WARM_UP, ROUND, EPISODES = 1280, 5000, 5

library, env = sys.argv[1:3]
width, batch, burst, threads, steps, *target = map(int, sys.argv[3:])
torch.set_num_threads(threads)
model = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[library]).SAC(
    "MlpPolicy",
    env,
    batch_size=batch,
    train_freq=burst,
    gradient_steps=burst,
    learning_starts=1024,
    policy_kwargs={"net_arch": [width, width]},
    seed=0,
    device="cpu",
)

if target:
    score, end = -float("inf"), time.perf_counter() + target[1]
    while model.num_timesteps < steps and score < target[0] and time.perf_counter() < end:
        model.learn(ROUND, reset_num_timesteps=False)
        score = float(evaluate_policy(model, gym.make(env), EPISODES, warn=False)[0])
    print(json.dumps({"steps": model.num_timesteps, "return": score}))
else:
    model.learn(WARM_UP)
    start, before = time.perf_counter(), model._n_updates
    model.learn(steps, reset_num_timesteps=False)
    seconds, updates = time.perf_counter() - start, model._n_updates - before
    taken = model.num_timesteps - WARM_UP
    print(json.dumps({"steps": taken, "seconds": seconds, "updates": updates}))
