"""RLlib without remote runners: rllib_ppo.py WARM_UP_UPDATES TIMED_UPDATES"""

import sys

import torch
from ray.rllib.algorithms.ppo import PPOConfig
from rllib_timing import print_timing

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
print_timing(algorithm, "default_policy", warm_up, updates)
