"""Convert a Stable-Baselines3 model into an ONNX file that Rollyard can play.

    python sb3_to_onnx.py PPO ppo_cartpole.zip served.onnx
    rollyard promote tuesday --model pole gate.incumbent=served.onnx

It needs Stable-Baselines3 and onnx, but not Rollyard. It is for an observation that is one array,
and a model that was trained without VecNormalize.
"""

import sys

import gymnasium as gym
import stable_baselines3
import torch


class Predict(torch.nn.Module):
    """What `predict(observation, deterministic=True)` does, in operations that can be traced."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation):
        action = self.policy._predict(observation, deterministic=True)
        space = self.policy.action_space
        if not isinstance(space, gym.spaces.Box):
            return action
        low, high = torch.as_tensor(space.low), torch.as_tensor(space.high)
        if self.policy.squash_output:
            action = low + (action + 1) / 2 * (high - low)
        return torch.clamp(action, low, high)


if __name__ == "__main__":
    algorithm, saved, target = sys.argv[1:]
    model = getattr(stable_baselines3, algorithm).load(saved, device="cpu")
    example = torch.as_tensor(model.observation_space.sample())[None]
    torch.onnx.export(Predict(model.policy).eval(), (example,), target, dynamo=False)
