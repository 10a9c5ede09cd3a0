"""Small arrays of bytes: which are grids of codes, and which are images."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces as gs

from rollyard.envs.spaces import Spaces
from rollyard.tasks.evaluation.environments import fitting_spaces
from tests.support.pipelines import PPO, config_of


class Board(gym.Env):
    """Shows a camera, and a board whose values run from 0 to `most`."""

    action_space = gs.Discrete(2)

    def __init__(self, side=8, most=10, high=255):
        board, camera = (gs.Box(0, top, (side, side, 3), np.uint8) for top in (high, 255))
        self.observation_space, self.most = gs.Dict(board=board, camera=camera), most

    def reset(self, *, seed=None, options=None):
        ramp = np.linspace(0, 1, 3) * np.ones(self.observation_space["board"].shape)
        return {"board": np.uint8(self.most * ramp), "camera": np.uint8(255 * ramp)}, {}


@pytest.mark.parametrize(
    ("override", "version", "images"),
    [
        ("env.kwargs.side=8", 2, ["camera"]),
        ("env.kwargs.side=25", 2, ["camera"]),
        ("env.kwargs.side=32", 2, ["board", "camera"]),
        ("env.kwargs.most=200", 2, ["board", "camera"]),
        ("env.kwargs.most=0", 2, ["board", "camera"]),
        ("env.kwargs.high=10", 2, ["board", "camera"]),
        ("env.images=[board]", 2, ["board"]),
        ("env.kwargs.side=8", 1, ["board", "camera"]),
    ],
)
def test_a_grid_of_codes_is_flattened_and_its_run_remembers_that(override, version, images):
    spaces = fitting_spaces(config_of(*PPO, f"env.id={__name__}:Board", override), version)
    stored = Spaces.from_description(spaces.describe())
    assert list(stored.images) == [f"observation.{key}" for key in images]
