"""RLlib without remote runners: rllib_ppo.py WARM_UP_UPDATES TIMED_UPDATES"""

import json
import sys
import time

import torch
from ray.rllib.algorithms.ppo import PPOConfig

warm_up, updates = map(int, sys.argv[1:])
torch.set_num_threads(1)
algorithm = (
    PPOConfig()
    .environment("CartPole-v1")
    .env_runners(num_env_runners=0, num_envs_per_env_runner=8, rollout_fragment_length=256)
    .training(train_batch_size_per_learner=2048, minibatch_size=64, num_epochs=10, lr=3e-4)
    .rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})
    .debugging(seed=0)
    .build_algo()
)
optimizer = algorithm.learner_group._learner.get_optimizer("default_policy")


def train(count: int) -> tuple[int, int]:
    """Environment steps and gradient steps so far."""
    results = [algorithm.train() for _ in range(count)]
    taken = max(int(state["step"]) for state in optimizer.state.values())
    return int(results[-1]["num_env_steps_sampled_lifetime"]), taken


before = train(warm_up)
start = time.perf_counter()
after = train(updates)
seconds = time.perf_counter() - start
steps, taken = after[0] - before[0], after[1] - before[1]
print(json.dumps({"steps": steps, "seconds": seconds, "gradient_steps": taken}))
