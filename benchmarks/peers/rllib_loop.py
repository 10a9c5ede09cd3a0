"""A bare RLlib loop on a config in JSON: python rllib_loop.py CONFIG WARM_UP STEPS"""

import json
import sys
import time

import ray
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.connectors.env_to_module import MeanStdFilter

given, warm_up, steps = json.loads(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
agent = given["agent"]
_, config = ALGORITHMS[agent["algorithm"]]()
config.rl_module(model_config=agent["settings"].pop("model_config"))
config.update_from_dict(agent["settings"]).environment(given["env"]["id"])
config.env_runners(num_env_runners=0, num_envs_per_env_runner=given["env"]["count"])
if agent["normalize_observations"]:
    config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())

ray.init(include_dashboard=False)
algorithm, marks = config.build_algo(), []
while not marks or marks[-1][0] < steps:
    marks.append((algorithm.train()["num_env_steps_sampled_lifetime"], time.time()))
first = next(mark for mark in marks if mark[0] >= warm_up)
print(json.dumps({"steps_per_second": (marks[-1][0] - first[0]) / (marks[-1][1] - first[1])}))
