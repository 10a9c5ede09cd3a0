"""Running means and variances. They are weights: saved with the policy, frozen in evaluation."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from rollyard.core.communicator import ALONE, Communicator
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.config import VERSION

_LOW, _HIGH = np.array(-10, np.float32), np.array(10, np.float32)
_EPSILON = 1e-8
_ROUNDING = 1e-15  # a spread below this share of the mean, or of 1, is not the entry's own


@dataclass(frozen=True)
class Normalizer:
    count: float
    mean: Array
    variance: Array
    version: int = VERSION
    """That of the `Spaces`."""

    @classmethod
    def blank(cls, size: int, version: int = VERSION) -> Self:
        return cls(0.0, np.zeros(size), np.ones(size), version)

    @classmethod
    def from_weights(cls, weights: Arrays, name: str, version: int = VERSION) -> Self:
        count, mean, variance = (weights[f"{name}.{k}"] for k in ("count", "mean", "variance"))
        return cls(count.item(), mean, variance, version)

    def weights(self, name: str) -> Arrays:
        return {f"{name}.{k}": np.asarray(getattr(self, k)) for k in ("count", "mean", "variance")}

    def including(self, batch: Array, communicator: Communicator = ALONE) -> Self:
        """The statistics of all that was seen before, and of every rank's `batch [row, size]`."""
        if batch.dtype == np.float64 and batch.shape[1] > 1:  # a sum would round an offset
            shifted = batch - batch[0]
            mean, variance = batch[0] + shifted.mean(axis=0), shifted.var(axis=0)
        else:
            mean, variance = batch.mean(0, np.float64), batch.var(0, np.float64)
        merged, own = self, (len(batch), mean, variance)
        for part in communicator.gather(own):
            merged = merged._merged(*part)
        return merged

    def _merged(self, rows: int, mean: Array, variance: Array) -> Self:
        count = self.count + rows
        old, new, shift = self.count / count, rows / count, mean - self.mean
        variance = old * self.variance + new * variance
        variance = variance + old * new * shift**2
        return replace(self, count=count, mean=self.mean + new * shift, variance=variance)

    @property
    def spread(self) -> Array:
        """The standard deviation, and 0 while nothing has been seen."""
        return np.sqrt(self.variance) if self.count else np.zeros_like(self.variance)

    @property
    def has_varied(self) -> Array:
        has_varied: Array = np.sqrt(self.variance) > _ROUNDING * np.maximum(np.abs(self.mean), 1)
        return has_varied

    def scores(self, batch: Array) -> Array:
        """In standard deviations from the mean, however many, and in the batch's float type."""
        centre = self.mean if batch.dtype == np.float64 else self._centre
        scores: Array = (batch - centre) * self._precision
        return scores

    def scale(self, batch: Array) -> Array:
        """Without centring: shifting a reward would change what it pays to stay alive."""
        return clipped(batch * self._precision).astype(np.float32)

    @cached_property
    def _centre(self) -> Array:
        return self.mean.astype(np.float32)

    @cached_property
    def _precision(self) -> Array:
        epsilon: Array | float = _EPSILON
        if self.version > 1:  # it must not drown an entry that is small by nature
            epsilon = np.where(self.has_varied, np.minimum(_EPSILON, self.variance / 100), _EPSILON)
        return np.asarray(1 / np.sqrt(self.variance + epsilon), np.float32)


def clipped(scores: Array) -> Array:
    within: Array = np.minimum(np.maximum(scores, _LOW), _HIGH)  # faster than np.clip
    return within
