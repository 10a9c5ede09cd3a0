"""A Dict or Tuple of actions as one flat row, which is unpacked only beside the environment."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces as gs

from .nesting import CONTAINERS, Space, leaves, nested

if TYPE_CHECKING:
    from ...core.protocols import Array


class ActionRows:
    """A row holds the environment's own values as float64: the discrete leaves, then the Boxes."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._leaves = found = [leaf for _, leaf in leaves(space)]
        self._order = sorted(range(len(found)), key=lambda index: isinstance(found[index], gs.Box))
        self._columns: dict[int, Array] = {}
        self.size = 0
        for index in self._order:
            self._columns[index] = self.size + np.arange(math.prod(found[index].shape or ()))
            self.size += len(self._columns[index])

    @classmethod
    def of(cls, space: Space) -> ActionRows | None:
        """None for a space whose actions are arrays as they are."""
        return cls(space) if isinstance(space, CONTAINERS) else None

    def split(self, rows: Array) -> list[Array]:
        """`[batch, *shape]` for each leaf, of the leaf's type and in the space's order."""
        return [
            rows.take(self._columns[index], axis=1)
            .astype(leaf.dtype)
            .reshape(len(rows), *(leaf.shape or ()))
            for index, leaf in enumerate(self._leaves)
        ]

    def join(self, batches: Sequence[Array]) -> Array:
        """The rows that `split` turns into these batches."""
        flat = [batches[index].reshape(len(batches[index]), -1) for index in self._order]
        return np.concatenate(flat, axis=1, dtype=np.float64)

    def nested(self, rows: Array) -> Any:
        """The rows as a `VectorEnv` takes them: nested like the space, with `[batch, ...]`."""
        return nested(self._space, iter(self.split(rows)))

    def action(self, row: Array) -> Any:
        """One row as a member of the space."""
        return nested(self._space, (batch[0] for batch in self.split(row[None])))


class RowActions(gym.Wrapper):  # type: ignore[type-arg]
    """Lets an environment with a Dict or Tuple of actions be stepped with rows."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._rows = ActionRows(env.action_space)

    def step(self, action: Array) -> Any:
        return self.env.step(self._rows.action(action))
