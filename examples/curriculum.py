"""A corridor that is too long to cross by chance, and a curriculum that lengthens it.

rollyard run curriculum.yaml
"""

from typing import Any

import gymnasium as gym
import numpy as np

LENGTH = 30


class Corridor(gym.Env[Any, Any]):
    """Each cell has one door that leads on, and one that ends the episode. Only the exit pays."""

    observation_space = gym.spaces.Discrete(LENGTH + 1)
    action_space = gym.spaces.Discrete(2)
    doors = np.random.default_rng(0).integers(2, size=LENGTH)

    def __init__(self) -> None:
        self.distance = LENGTH

    def set_distance(self, distance: int) -> None:
        """Start later episodes so many cells before the exit."""
        self.distance = distance

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.cell = LENGTH - self.distance
        return self.cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        is_right = bool(action == self.doors[self.cell])
        self.cell += is_right
        is_out = self.cell == LENGTH
        return self.cell, float(is_out), is_out or not is_right, False, {}


class Curriculum:
    """Moves the start back whenever most training episodes reach the exit."""

    def __init__(self, threshold: float = 0.5) -> None:
        self.threshold, self.distance = threshold, 0

    def after_update(self, run: Any) -> None:
        is_easy = not self.distance or run.metrics.get("return", 0) > self.threshold
        if is_easy and self.distance < LENGTH:
            self.distance += 2
            run.call_envs("set_distance", self.distance)
        run.record("distance", self.distance)

    def get_state(self) -> int:
        return self.distance

    def set_state(self, distance: int) -> None:
        self.distance = distance
