"""The user's own metrics: values from `info`, reduced to one number an episode."""

import math
from collections.abc import Mapping
from typing import Any

from rollyard.core.protocols import State
from rollyard.envs.config import Reduction
from rollyard.envs.portable.measures import measured


class InfoTally:
    def __init__(self, reductions: Mapping[str, Reduction]) -> None:
        self._reductions = reductions
        self._tallies: dict[str, dict[str, float]] = {}

    def add(self, info: Mapping[str, Any]) -> None:
        """Count one frame. A key that is absent, None or not finite was not measured in it."""
        for key in self._reductions:
            value = measured(info, key)
            if value is not None and math.isfinite(value):
                old = self._tallies.get(key, {"sum": 0, "count": 0, "max": value, "min": value})
                self._tallies[key] = {
                    "last": value,
                    "sum": old["sum"] + value,
                    "count": old["count"] + 1,
                    "max": max(old["max"], value),
                    "min": min(old["min"], value),
                }

    def reduced(self) -> dict[str, float]:
        return {
            key: tally["sum"] / tally["count"] if how == "mean" else tally[how]
            for key, how in self._reductions.items()
            if (tally := self._tallies.get(key))
        }

    def state(self) -> State:
        return dict(self._tallies)

    def load(self, state: State) -> None:
        self._tallies = dict(state)
