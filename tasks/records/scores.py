"""The results of some episodes, with their statistics."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Self

import numpy as np

from rollyard.core.protocols import Episode
from rollyard.core.seeds import generator
from rollyard.tasks.records.record import Part

_RESAMPLES = 2000
_BLOCK = 50  # resamples at a time, to bound the memory


class TaskResult(Part):
    """How a meta-learner did on one task."""

    task: int
    frames: int
    """The adaptation budget that each fresh master had."""
    mean_return: float | None
    """Of those masters, afterwards."""
    curve: list[tuple[int, float]]
    """Their mean return while they adapted, by the frames so far."""
    subpolicies: list[float]
    """The mean return of each one alone."""

    def whole_curve(self) -> list[tuple[int, float]]:
        return self.curve + ([] if self.mean_return is None else [(self.frames, self.mean_return)])

    def means(self) -> dict[str, float]:
        adapted = {} if self.mean_return is None else {"adapted": self.mean_return}
        return adapted | {f"subpolicy_{k}": mean for k, mean in enumerate(self.subpolicies)}


class Score(Part):
    mean_return: float | None
    interval: tuple[float, float] | None
    """A 95% percentile-bootstrap interval of the mean return, given two episodes or more."""
    returns: list[float]
    lengths: list[int]
    seeds: list[int]
    metrics: dict[str, list[float | None]]
    """The user's own; None for an episode that never reported the key."""
    capped: int
    tasks: list[TaskResult] = []

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Self:
        outcomes = [episode["outcome"] for episode in episodes]
        returns = [outcome["reward"] for outcome in outcomes]
        names = sorted({name for outcome in outcomes for name in outcome["metrics"]})
        return cls(
            mean_return=fmean(returns) if returns else None,
            interval=_interval(returns) if len(returns) > 1 else None,
            returns=returns,
            lengths=[outcome["frames"] for outcome in outcomes],
            seeds=[outcome["seed"] for outcome in outcomes],
            metrics={name: [o["metrics"].get(name) for o in outcomes] for name in names},
            capped=sum(episode["capped"] for episode in episodes),
        )

    def columns(self) -> dict[str, Sequence[float | None]]:
        """`return`, `length` and the user's metrics, with a value for each episode."""
        return {"return": self.returns, "length": self.lengths, **self.metrics}

    def means(self) -> dict[str, float]:
        """Of each column, over the episodes that reported it."""
        return {name: fmean(self._reported(name)) for name, own in self.columns().items() if own}

    def mean(self, metric: str) -> float | None:
        """None unless it was reported, and is finite."""
        values = self._reported(metric)
        return fmean(values) if values and all(map(math.isfinite, values)) else None

    def interval_of(self, metric: str) -> tuple[float, float] | None:
        """As `interval` is of the return."""
        if metric == "return":
            return self.interval
        values = self._reported(metric)
        return _interval(values) if values[1:] and self.mean(metric) is not None else None

    def ranking(self, metric: str, goal: str) -> list[int]:
        """The episodes that have a finite value of it, best first."""
        column, sign = enumerate(self.columns().get(metric, ())), -1 if goal == "max" else 1
        keys = {
            i: sign * value for i, value in column if value is not None and math.isfinite(value)
        }
        return sorted(keys, key=keys.__getitem__)

    def _reported(self, metric: str) -> list[float]:
        return [value for value in self.columns().get(metric, ()) if value is not None]


def _interval(values: Sequence[float]) -> tuple[float, float]:
    rng, sample = generator(0, "bootstrap"), np.array(values)
    blocks = (rng.choice(sample, (_BLOCK, len(sample))) for _ in range(_RESAMPLES // _BLOCK))
    means = np.concatenate([block.mean(axis=1) for block in blocks])
    low, high = np.percentile(means, [2.5, 97.5]).tolist()
    return low, high
