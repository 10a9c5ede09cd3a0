"""A script such as RLlib's users write, with nothing of Rollyard: python ... new|old FOLDER

It leaves a trial as Tune would, and prints the return of RLlib's own evaluation.
"""

import sys

import gymnasium as gym
import numpy as np
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter


class Signs(gym.Env):
    """Pays `pay` for naming the sign of a signal that only a filter brings to a usable scale."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gym.spaces.Box(10, 30, (1,), np.float32)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, config):
        self.pay, self.render_mode = config["pay"], config.get("render_mode")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.signal(), {}

    def step(self, action):
        reward, self.age = self.pay * float(np.sign(action[0] - 20) == self.sign), self.age + 1
        return self.signal(), reward, self.age == 10, False, {}

    def signal(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([500 + self.sign])

    def render(self):
        return np.full((16, 16, 3), 20 * self.age, np.uint8)


tune.register_env("signs", Signs)

if __name__ == "__main__":
    stack, folder = sys.argv[1:]
    config = PPOConfig().environment("signs", env_config={"pay": 1}).debugging(seed=0)
    config.training(lr=0.01, gamma=0, train_batch_size=200, minibatch_size=100, num_epochs=4)
    config.evaluation(
        evaluation_interval=4, evaluation_config={"explore": False, "env_config": {"pay": 3}}
    )
    if stack == "old":
        config.api_stack(False, False).training(model={"fcnet_hiddens": [8]})
        config.env_runners(num_env_runners=0, observation_filter="MeanStdFilter")
    else:
        config.environment(Signs).rl_module(model_config={"fcnet_hiddens": [8]})
        config.env_runners(num_env_runners=0, env_to_module_connector=lambda *_: MeanStdFilter())
    saving = tune.CheckpointConfig(checkpoint_frequency=2, checkpoint_at_end=True)
    run = tune.RunConfig(
        stack, folder, stop={"training_iteration": 4}, checkpoint_config=saving, verbose=0
    )
    result = tune.Tuner("PPO", param_space=config, run_config=run).fit().get_best_result()
    print(result.metrics["evaluation"]["env_runners"]["episode_return_mean"], result.path)
