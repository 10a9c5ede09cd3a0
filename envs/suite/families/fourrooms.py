"""Fourrooms: a slippery grid, in which the task says which of four cells pays."""

from typing import Any

import gymnasium as gym
import numpy as np

from rollyard.envs.suite.families.family import Family

_SIDE = 13
_MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
_DOORS = {(3, 6), (10, 6), (6, 2), (7, 9)}
START = 62
GOALS = (68, 80, 90, 103)
SLIP = 1 / 3


def _is_free(row: int, column: int) -> bool:
    is_wall = column == 6 or row == (6 if column < 6 else 7)
    return not is_wall or (row, column) in _DOORS


CELLS = [(r, c) for r in range(1, _SIDE - 1) for c in range(1, _SIDE - 1) if _is_free(r, c)]
_NUMBERS = {cell: number for number, cell in enumerate(CELLS)}
NEIGHBOURS = [[_NUMBERS.get((r + down, c + across)) for down, across in _MOVES] for r, c in CELLS]
"""By cell and action: where it leads, or None for a wall."""


class Fourrooms(Family):
    """It shows the number of its cell. A move may be followed by a second, at random."""

    task_count = len(GOALS)
    observation_space = gym.spaces.Discrete(len(CELLS))
    action_space: gym.Space[Any] = gym.spaces.Discrete(len(_MOVES))

    def _start(self) -> int:
        self._cell = START
        return START

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if (moved := NEIGHBOURS[self._cell][action]) is not None:
            if (draw := self.np_random.random() / SLIP) < 1:
                free = [cell for cell in NEIGHBOURS[moved] if cell is not None]
                moved = free[int(draw * len(free))]
            self._cell = moved
        return self._cell, float(self._cell == GOALS[self._task]), False, False, {}

    def render(self) -> Any:
        picture = np.full((_SIDE, _SIDE, 3), (51, 65, 85), np.uint8)
        picture[*zip(*CELLS, strict=True)] = 255
        picture[CELLS[GOALS[self._task]]] = (134, 239, 172)
        picture[CELLS[self._cell]] = (37, 99, 235)
        return picture.repeat(24, axis=0).repeat(24, axis=1)
