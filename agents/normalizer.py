"""Running means and variances. They are weights: saved with the policy, frozen in evaluation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from rollyard.core.protocols import Array, Arrays
from rollyard.core.team import ALONE, Team

_LOW, _HIGH = np.array(-10, np.float32), np.array(10, np.float32)
_EPSILON = 1e-8


@dataclass(frozen=True)
class Normalizer:
    count: float
    mean: Array
    variance: Array

    @classmethod
    def blank(cls, size: int) -> Self:
        return cls(0.0, np.zeros(size), np.ones(size))

    @classmethod
    def from_weights(cls, weights: Arrays, name: str) -> Self:
        count, mean, variance = (weights[f"{name}.{k}"] for k in ("count", "mean", "variance"))
        return cls(count.item(), mean, variance)

    def weights(self, name: str) -> Arrays:
        return {f"{name}.{k}": np.asarray(getattr(self, k)) for k in ("count", "mean", "variance")}

    def including(self, batch: Array, team: Team = ALONE) -> Self:
        """The statistics of all that was seen before, and of every rank's `batch [row, size]`."""
        own = len(batch), batch.mean(axis=0, dtype=np.float64), batch.var(axis=0, dtype=np.float64)
        merged = self
        for part in team.gather(own):
            merged = merged._merged(*part)
        return merged

    def _merged(self, rows: int, mean: Array, variance: Array) -> Self:
        count = self.count + rows
        old, new, shift = self.count / count, rows / count, mean - self.mean
        variance = old * self.variance + new * variance
        return type(self)(count, self.mean + new * shift, variance + old * new * shift**2)

    def standardize(self, batch: Array) -> Array:
        return _clipped(self.scores(batch))

    def scores(self, batch: Array) -> Array:
        """In standard deviations from the mean, however many."""
        scores: Array = (batch - self._centre) * self._precision
        return scores

    def scale(self, batch: Array) -> Array:
        """Without centring: shifting a reward would change what it pays to stay alive."""
        return _clipped((batch * self._precision).astype(np.float32))

    @cached_property
    def _centre(self) -> Array:
        return self.mean.astype(np.float32)

    @cached_property
    def _precision(self) -> Array:
        return np.asarray(1 / np.sqrt(self.variance + _EPSILON), np.float32)


def _clipped(values: Array) -> Array:
    clipped: Array = np.minimum(np.maximum(values, _LOW), _HIGH)  # faster than np.clip
    return clipped
