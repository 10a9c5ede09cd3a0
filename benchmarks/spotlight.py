"""A small pixel task with a distractor, made as it is played: no files, no renderer."""

from typing import Any

import gymnasium as gym
import numpy as np

from rollyard.core.protocols import Array

SIDE = 16
_GRID = np.stack(np.mgrid[:SIDE, :SIDE], axis=-1) + 0.5


class Spotlight(gym.Env[Array, Array]):
    """Steer a small white square to the centre, while large coloured blobs drift behind it.

    Each seed has its own colours and paths, so evaluation never shows a background of training.
    """

    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        self._place, self._age = rng.uniform(2, SIDE - 2, 2), 0
        self._colours = rng.uniform(0, 0.7, (3, 3))
        self._phases, self._speeds = rng.uniform(0, 7, (2, 2)), rng.uniform(0.1, 0.3, (2, 2))
        return self._picture(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        moved = self._place + action + self.np_random.normal(0, 0.3, 2)
        self._place = np.clip(moved, 2, SIDE - 2)
        self._age += 1
        reward = 1 - float(np.linalg.norm(self._place - SIDE / 2)) / 8.5
        return self._picture(), reward, False, self._age == 25, {}

    def cover(self) -> Array:
        """`[height, width]`: how much of each pixel the agent covers."""
        covered: Array = np.clip(2.5 - np.abs(_GRID - self._place), 0, 1).prod(axis=-1)
        return covered

    def _picture(self) -> Array:
        picture = np.broadcast_to(self._colours[0], (SIDE, SIDE, 3))
        centres = SIDE / 2 * (1 + 0.8 * np.sin(self._phases + self._speeds * self._age))
        for centre, colour in zip(centres, self._colours[1:], strict=True):
            blob = np.exp(-np.square(_GRID - centre).sum(axis=-1, keepdims=True) / 24)
            picture = picture + blob * (colour - picture)
        shown: Array = np.rint(255 * (picture + self.cover()[..., None] * (1 - picture)))
        return shown.astype(np.uint8)
