"""MovementBandits: two goals at random places, of which the task says which one pays."""

from typing import Any

import gymnasium as gym
import numpy as np

from rollyard.core.protocols import Array
from rollyard.envs.suite.families.family import Family

_SIDE = 400
_REACH = 50
_MOVES = ((0, 0), (20, 0), (-20, 0), (0, 20), (0, -20))


class MovementBandits(Family):
    """It shows its own place and both goals', in units of the field's side. There are no walls."""

    task_count = 2
    observation_space = gym.spaces.Box(-np.inf, np.inf, (6,), np.float32)
    action_space: gym.Space[Any] = gym.spaces.Discrete(len(_MOVES))

    def _start(self) -> Array:
        self._x = self._y = _SIDE // 2
        self._goals = self.np_random.uniform(0, _SIDE, (2, 2))
        self._paying = self._goals[self._task].tolist()
        self._first = np.array([self._x, self._y, *self._goals.ravel()], np.float32) / _SIDE
        return self._observation()

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        across, down = _MOVES[action]
        self._x += across
        self._y += down
        x, y = self._paying
        is_near = (self._x - x) ** 2 + (self._y - y) ** 2 < _REACH**2
        return self._observation(), float(is_near), False, False, {}

    def render(self) -> Any:
        """The goal that pays is green."""
        picture = np.full((_SIDE, _SIDE, 3), 255, np.uint8)
        rows, columns = np.ogrid[:_SIDE, :_SIDE]
        discs = [
            (self._goals[1 - self._task], _REACH, (203, 213, 225)),
            (self._paying, _REACH, (134, 239, 172)),
            ((self._x, self._y), 10, (37, 99, 235)),
        ]
        for (x, y), radius, colour in discs:
            picture[(columns - x) ** 2 + (rows - y) ** 2 < radius**2] = colour
        return picture

    def _observation(self) -> Array:
        seen: Array = self._first.copy()
        seen[0], seen[1] = self._x / _SIDE, self._y / _SIDE
        return seen
