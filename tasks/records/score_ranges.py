"""The lowest and highest values that episodes have had. The gate allows for them to recur."""

import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from rollyard.envs.config import EnvConfig
from rollyard.tasks.records.commits import Part, digest

Ranges: TypeAlias = dict[str, tuple[float, float]]
"""The lowest and highest value of `return`, `length` and each metric."""
UNKNOWN_ENV = "unknown"
"""The `env_key` where the environment is not recorded, or the values are estimates."""


def env_key(env: EnvConfig, max_frames: int | None = None) -> str:
    """Return a checksum of the settings that decide which values an episode can have."""
    keys = {key: v for key, v in env.learning_keys(defaults=False).items() if key != "count"}
    return digest([keys, max_frames])[:16]


class ScoreRanges(Part):
    """The ranges that were seen in each environment. Records store them as `extremes`."""

    by_env: dict[str, Ranges] = {}
    """The ranges, by `env_key`."""

    @classmethod
    def of(cls, env: str, columns: Mapping[str, Iterable[float | None]]) -> "ScoreRanges":
        ranges: Ranges = {}
        for name, column in columns.items():
            if values := [value for value in column if value is not None and not math.isnan(value)]:
                ranges[name] = (float(min(values)), float(max(values)))
        return cls(by_env={env: ranges} if ranges else {})

    def including(self, *others: "ScoreRanges") -> "ScoreRanges":
        by_env = dict(self.by_env)
        for other in others:
            for env, ranges in other.by_env.items():
                by_env[env] = _spanning([by_env.get(env, {}), ranges])
        return ScoreRanges(by_env=by_env)

    def overall(self) -> Ranges:
        """Return the ranges over all environments."""
        return _spanning(self.by_env.values())


class TrainingRanges(Part):
    """The ranges of a run's prefill, and of its training episodes up to a checkpoint."""

    extremes: ScoreRanges = ScoreRanges()
    since_step: int = 0
    """Training up to this step was stored before format 5, and has left only its curves."""


def _spanning(parts: Iterable[Ranges]) -> Ranges:
    whole: Ranges = {}
    for part in parts:
        for name, (low, high) in part.items():
            lowest, highest = whole.get(name, (low, high))
            whole[name] = (min(low, lowest), max(high, highest))
    return whole
