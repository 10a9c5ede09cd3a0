"""A goal-conditioned environment whose `compute_reward` takes no batch, and needs a reset."""

import gymnasium as gym
import numpy as np


class Line(gym.Env):
    """Move along a line to a goal. A place's second entry does not matter."""

    margin = 0

    def __init__(self):
        place = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = gym.spaces.Dict(achieved_goal=place, desired_goal=place)
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reach, self.steps = 0.3, 0
        self.place, self.goal = np.float32([[0, 0], [self.np_random.uniform(-3, 3), 0]])
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place, self.steps = self.place + np.float32([action[0], 0]), self.steps + 1
        reward = Line.compute_reward(self, self.place, self.goal, {})
        seen = {"achieved_goal": self.place, "desired_goal": self.goal}
        return seen, reward, False, self.steps == 10, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (abs(achieved_goal[0] - desired_goal[0]) < self.reach + self.margin) - 1.0

    def widen(self, margin):
        self.margin = margin
