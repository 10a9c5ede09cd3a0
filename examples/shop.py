"""A shop orders crates and sets a price each day: Dict actions, with a discrete part and a Box."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

DAYS, SHELF, CRATE = 28, 50, 5
UNIT_COST, HOLDING_COST = 2.0, 0.2


class Shop(gym.Env[np.ndarray, dict]):
    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.float32([SHELF, 1]))  # stock, and is it a weekend
        self.action_space = spaces.Dict(order=spaces.Discrete(5), price=spaces.Box(2, 20, (1,)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.day, self.stock = 0, 10
        return self._observe(), {}

    def step(self, action: dict) -> tuple[np.ndarray, float, bool, bool, dict]:
        ordered, price = CRATE * int(action["order"]), float(action["price"][0])
        visitors = 60 if self._is_weekend() else 30
        stock = min(self.stock + ordered, SHELF)
        sold = min(stock, self.np_random.poisson(visitors * np.exp(-price / 4)))
        self.day, self.stock = self.day + 1, stock - sold
        profit = price * sold - UNIT_COST * ordered - HOLDING_COST * self.stock
        return self._observe(), profit, False, self.day == DAYS, {}

    def _is_weekend(self) -> bool:
        return self.day % 7 >= 5

    def _observe(self) -> np.ndarray:
        return np.float32([self.stock, self._is_weekend()])
