"""A task that needs memory: `rollyard run memory.yaml`."""

import gymnasium as gym


class Cue(gym.Env):
    """Shows one of two actions at first, and pays for taking it at the episode's last step."""

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)

    def __init__(self, length=4):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.steps += 1
        is_over = self.steps == self.length
        return 2, float(is_over and action == self.cue), is_over, False, {}
