"""Finds and reports values so far from all others that they would ruin the normalisation."""

import logging
from collections.abc import Callable

import numpy as np

from rollyard.core.protocols import Array, State
from rollyard.envs.config import VERSION

logger = logging.getLogger(__name__)

OBSERVATION_FACTOR = 100
"""An outlier is this many times further out than the entry's usual values."""
UNVARIED_LIMIT = 1000
"""How far an entry that hardly ever varies may move, as a one-hot or a sparse reward does."""
_REWARD_FACTOR = 1000
_LIKE_SIZE = 100  # a reward within this factor of an earlier outlier is that outlier again
_FEW = 8
_GROSS_FACTOR = 1e6


class Outliers:
    """Detects outliers in a trainer's observations and rewards, and counts them.

    An observed value is an outlier only while it is rare. Once more than 1% of a batch is as far
    out, the entry has changed, unless the value is a million times too large, as from a sensor
    that is stuck. A reward is an outlier only the first time, since a rare reward that comes again
    is part of the task.
    """

    def __init__(self, version: int = VERSION) -> None:
        """Under version 1 of the `Spaces` nothing is an outlier, so that a run goes on exactly."""
        self._is_on = version > 1
        self.count = 0
        self.largest_reward: float | None = None
        """The largest absolute reward that is no outlier. None until rewards have been seen."""
        self._outlying_reward = 0.0
        self.reported: dict[str, tuple[str, float, float]] = {}
        """The arguments of the first `report` of each entry."""

    def state(self) -> State:
        return {"count": self.count, "rewards": [self.largest_reward, self._outlying_reward]}

    def load(self, state: State | None) -> None:
        if state:
            self.count = state["count"]
            self.largest_reward, self._outlying_reward = state["rewards"]

    def metrics(self) -> dict[str, float]:
        return {"outliers": self.count} if self.count else {}

    def cleaned(self, rows: Array, std: Array, name: Callable[[int], str]) -> tuple[Array, int]:
        """Return `[row, column]` with medians in place of outliers, and how many rows held any.

        `std [column]` is the standard deviation so far, or 0 where none is known.
        """
        span = rows.max(axis=0).astype(np.float64) - rows.min(axis=0)
        suspects = np.flatnonzero(span > OBSERVATION_FACTOR * std)
        if not (self._is_on and len(suspects)):
            return rows, 0
        values = rows[:, suspects].astype(np.float64)
        median = np.partition(values, len(rows) // 2, axis=0)[len(rows) // 2]
        distance = np.abs(values - median)
        usual = _largest_but(distance, max(_FEW, len(rows) // 100))
        limit = OBSERVATION_FACTOR * np.maximum(usual, std[suspects])
        limit = np.where(usual > 0, limit, np.maximum(limit, UNVARIED_LIMIT))
        bulk = np.maximum(_largest_but(distance, len(rows)), std[suspects])
        gross = np.where(bulk > 0, _GROSS_FACTOR * np.maximum(bulk, 1), np.inf)
        is_outlier = distance > np.minimum(limit, gross)
        if not is_outlier.any():
            return rows, 0
        row, column = np.argwhere(is_outlier)[0]
        self.report(name(suspects[column]), values[row, column], median[column])
        rows = rows.copy()
        rows[:, suspects] = np.where(is_outlier, median, values)
        return rows, int(is_outlier.any(axis=1).sum())

    def observe_rewards(self, rewards: Array) -> None:
        """Look for outliers in a batch of rewards. Call it before `limited`."""
        sizes = np.abs(rewards, dtype=np.float64).ravel()
        known = self.largest_reward or 0.0
        if self._is_on and sizes.max() > _REWARD_FACTOR * known:
            usual = max(known, float(_largest_but(sizes, _FEW)))
            earlier = self._outlying_reward
            is_new = (sizes > _LIKE_SIZE * earlier) | (sizes < earlier / _LIKE_SIZE)
            is_outlier = is_new & (sizes > (_REWARD_FACTOR * usual or UNVARIED_LIMIT))
            if is_outlier.any():
                self.count += int(is_outlier.sum())
                self._outlying_reward = float(sizes.max(where=is_outlier, initial=0))
                self.report("The reward", rewards.ravel()[is_outlier][0], usual)
                sizes = sizes[~is_outlier]
        self.largest_reward = float(sizes.max(initial=known))

    def limited(self, rewards: Array) -> Array:
        """Return the rewards with outliers clipped to the size of the largest other reward."""
        if not self._outlying_reward:
            return rewards
        return np.clip(rewards, -(limit := self.largest_reward or 1.0), limit)

    def report(self, name: str, value: float, usual: float) -> None:
        """Log a warning, once for each entry of the observation and once for the reward."""
        if (entry := name.partition("[")[0]) not in self.reported:
            self.reported[entry] = name, value, usual
            logger.warning(
                "%s was %.4g, an outlier beside usual values such as %.4g. It is left out of the "
                "normalisation statistics. If it is a fault, correct the environment.",
                *(name, value, usual),
            )


def _largest_but(values: Array, few: int) -> Array:
    """Return the maximum over the first axis, without the `few` largest or at most a quarter."""
    place = len(values) - 1 - min(few, len(values) // 4)
    largest: Array = np.partition(values, place, axis=0)[place]
    return largest
