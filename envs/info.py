"""The user's own metrics: values from `info`, reduced to one number an episode."""

import math
from collections.abc import Mapping
from typing import Any

from rollyard.core.protocols import State
from rollyard.envs.config import MetricConfig
from rollyard.envs.portable.measures import measured


class InfoTally:
    def __init__(self, metrics: Mapping[str, MetricConfig]) -> None:
        self._metrics = metrics
        self._tallies: dict[str, dict[str, float]] = {}

    def add(self, info: Mapping[str, Any]) -> None:
        """Count one frame. A key that is absent, None or NaN was not measured in it."""
        for key in self._metrics:
            value = measured(info, key)
            if value is not None and not math.isnan(value):
                old = self._tallies.get(key, {"sum": 0, "count": 0, "max": value, "min": value})
                self._tallies[key] = {
                    "last": value,
                    "sum": old["sum"] + value,
                    "count": old["count"] + 1,
                    "max": max(old["max"], value),
                    "min": min(old["min"], value),
                }

    def reduced(self) -> dict[str, float]:
        values = {}
        for key, metric in self._metrics.items():
            if tally := self._tallies.get(key):
                mean = tally["sum"] / tally["count"]
                value = mean if metric.reduce == "mean" else tally[metric.reduce]
                if not math.isnan(value):  # as the sum of inf and -inf is
                    values[key] = value
            elif metric.missing is not None:
                values[key] = metric.missing
        return values

    def state(self) -> State:
        return dict(self._tallies)

    def load(self, state: State) -> None:
        self._tallies = dict(state)
