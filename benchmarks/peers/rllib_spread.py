"""RLlib's shared-policy PPO on simple_spread: rllib_spread.py WARM_UP TIMED AGENT_CONFIG COUNT"""

import json
import sys

import torch
from mpe2.simple_spread_v4 import parallel_env
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune import register_env
from rllib_timing import print_timing

warm_up, updates, agent, count = map(json.loads, sys.argv[1:])
torch.set_num_threads(1)
register_env("spread", lambda _: ParallelPettingZooEnv(parallel_env()))
model = {"fcnet_hiddens": agent["net_arch"], "fcnet_activation": agent["activation"]}
algorithm = (
    PPOConfig()
    .environment("spread")
    .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    .env_runners(
        num_env_runners=0, num_envs_per_env_runner=count, rollout_fragment_length=agent["n_steps"]
    )
    .training(
        train_batch_size_per_learner=count * agent["n_steps"],
        minibatch_size=agent["batch_size"] * 26 // 25,  # it adds a row to each episode of 25 steps
        num_epochs=agent["n_epochs"],
    )
    .rl_module(model_config=model | {"vf_share_layers": False})
    .debugging(seed=0)
    .build_algo()
)
print_timing(algorithm, "shared", warm_up, updates)
