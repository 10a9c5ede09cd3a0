"""Families of tasks, from Meta Learning Shared Hierarchies (Frans et al., 2017).

A family has a `task_count`, and takes its task from `reset(options={"task": k})`.
"""

import abc
from typing import Any

import gymnasium as gym
import numpy as np

from rollyard.core.protocols import Array

_FAMILIES = {
    "MovementBandits-v0": ("MovementBandits", 50),
    "Fourrooms-v0": ("Fourrooms", 100),
}


def register() -> None:
    """Registers the families with Gymnasium, except under an id that is taken."""
    for name, (entry_point, limit) in _FAMILIES.items():
        if name not in gym.registry:
            gym.register(name, f"{__name__}:{entry_point}", max_episode_steps=limit)


class Family(gym.Env[Any, int], abc.ABC):
    """A family whose task is never observed. Unless a task is given, each episode draws one."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    task_count: int

    def __init__(self, task: int | None = None, render_mode: str | None = None) -> None:
        if task is not None and task not in range(self.task_count):
            raise ValueError(f"task must be from 0 to {self.task_count - 1}; got {task!r}")
        self._usual_task = task
        self.render_mode = render_mode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        task = (options or {}).get("task", self._usual_task)
        self._task = int(self.np_random.integers(self.task_count) if task is None else task)
        return self._start(), {}

    @abc.abstractmethod
    def _start(self) -> Any:
        """Begins an episode of `_task`, and returns its first observation."""


_FIELD = 400
_REACH = 50
_BANDIT_MOVES = ((0, 0), (20, 0), (-20, 0), (0, 20), (0, -20))


class MovementBandits(Family):
    """Two goals at random places in an open field. The task says which of them pays.

    The observation is the agent's place and both goals', in units of the field's side.
    """

    task_count = 2
    observation_space = gym.spaces.Box(-np.inf, np.inf, (6,), np.float32)
    action_space: gym.Space[Any] = gym.spaces.Discrete(len(_BANDIT_MOVES))

    def _start(self) -> Array:
        self._x = self._y = _FIELD // 2
        self._goals = self.np_random.uniform(0, _FIELD, (2, 2))
        self._paying = self._goals[self._task].tolist()
        self._first = np.array([self._x, self._y, *self._goals.ravel()], np.float32) / _FIELD
        return self._observation()

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        across, down = _BANDIT_MOVES[action]
        self._x += across
        self._y += down
        x, y = self._paying
        is_near = (self._x - x) ** 2 + (self._y - y) ** 2 < _REACH**2
        return self._observation(), float(is_near), False, False, {}

    def render(self) -> Any:
        """The goal that pays is green."""
        picture = np.full((_FIELD, _FIELD, 3), 255, np.uint8)
        rows, columns = np.ogrid[:_FIELD, :_FIELD]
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
        seen[0], seen[1] = self._x / _FIELD, self._y / _FIELD
        return seen


_GRID = 13
_GRID_MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
_DOORS = {(3, 6), (10, 6), (6, 2), (7, 9)}
START = 62
GOALS = (68, 80, 90, 103)
SLIP = 1 / 3


def _is_free(row: int, column: int) -> bool:
    is_wall = column == 6 or row == (6 if column < 6 else 7)
    return not is_wall or (row, column) in _DOORS


CELLS = [(r, c) for r in range(1, _GRID - 1) for c in range(1, _GRID - 1) if _is_free(r, c)]
_NUMBERS = {cell: number for number, cell in enumerate(CELLS)}
NEIGHBOURS = [
    [_NUMBERS.get((r + down, c + across)) for down, across in _GRID_MOVES] for r, c in CELLS
]
"""The cell that each action leads to from each cell, or None for a wall."""


class Fourrooms(Family):
    """A slippery grid, in which the task says which of four cells pays.

    The observation is the number of the agent's cell. A move may be followed by a random one.
    """

    task_count = len(GOALS)
    observation_space = gym.spaces.Discrete(len(CELLS))
    action_space: gym.Space[Any] = gym.spaces.Discrete(len(_GRID_MOVES))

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
        picture = np.full((_GRID, _GRID, 3), (51, 65, 85), np.uint8)
        picture[*zip(*CELLS, strict=True)] = 255
        picture[CELLS[GOALS[self._task]]] = (134, 239, 172)
        picture[CELLS[self._cell]] = (37, 99, 235)
        return picture.repeat(24, axis=0).repeat(24, axis=1)
