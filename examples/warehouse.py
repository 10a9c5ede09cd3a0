"""A robot fetches a parcel: Dict observations, an action mask, and a metric of its own."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
Observation = dict[str, np.ndarray]


class Warehouse(gym.Env[Observation, int]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, size: int = 6, render_mode: str | None = None) -> None:
        self.size, self.render_mode = size, render_mode
        place = spaces.Box(0, size - 1, (2,), np.int64)
        self.observation_space = spaces.Dict(robot=place, parcel=place, free=spaces.MultiBinary(4))
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        cells = self.np_random.choice(self.size**2, 2, replace=False)
        self.robot, self.parcel = np.stack(np.divmod(cells, self.size), axis=1)
        return self._observe(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict]:
        self.robot = self.robot + MOVES[action]
        arrived = bool((self.robot == self.parcel).all())
        return self._observe(), 1.0 if arrived else -0.05, arrived, False, {"success": arrived}

    def render(self) -> np.ndarray:
        floor = np.full((self.size, self.size, 3), 235, np.uint8)
        floor[*self.parcel], floor[*self.robot] = (200, 140, 60), (40, 90, 220)
        return floor.repeat(32, axis=0).repeat(32, axis=1)

    def _observe(self) -> Observation:
        reached = self.robot + MOVES
        free = ((reached >= 0) & (reached < self.size)).all(axis=1)
        return {"robot": self.robot, "parcel": self.parcel, "free": free.astype(np.int8)}
