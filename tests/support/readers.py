"""An environment and a wrapper that remember what they were given."""

import gymnasium as gym

from tests.support.environments import Walk


class Reader(Walk):
    def __init__(self, paths):
        super().__init__()
        self.paths = paths


class Signed(gym.Wrapper):
    def __init__(self, env, **login):
        super().__init__(env)
        self.login = login
