"""The running statistics by which agents standardise observations and scale rewards.

They count as weights: they are saved with the policy, and frozen in evaluation.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rollyard.agents.nn.features import VECTOR, Features
from rollyard.agents.nn.outliers import Outliers
from rollyard.core.communicator import ALONE, Communicator
from rollyard.core.protocols import Array, Arrays, Experience, Segment, State
from rollyard.envs.config import VERSION

_LOW, _HIGH = np.array(-10, np.float32), np.array(10, np.float32)
_EPSILON = 1e-8
_ROUNDING = 1e-15  # a standard deviation below this share of the mean, or of 1, is rounding error
_IMAGES_AT_ONCE = 256  # bounds the memory that their variance takes
_PREFILL_ROWS = 500  # one short episode is too little to tell an outlier by


@dataclass(frozen=True)
class Normalizer:
    """The mean and variance of each column of all the rows that it has seen."""

    count: float
    mean: Array
    variance: Array
    version: int = VERSION
    """The version of the run's `Spaces`."""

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
        """Return the statistics that also cover every rank's `batch [row, column]`."""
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
    def std(self) -> Array:
        """The standard deviation, or 0 while nothing has been seen."""
        return np.sqrt(self.variance) if self.count else np.zeros_like(self.variance)

    @property
    def has_varied(self) -> Array:
        has_varied: Array = np.sqrt(self.variance) > _ROUNDING * np.maximum(np.abs(self.mean), 1)
        return has_varied

    def scores(self, batch: Array) -> Array:
        """Return standard scores, unclipped and in the batch's float type."""
        centre = self.mean if batch.dtype.itemsize == 8 else self._centre
        scores: Array = (batch - centre) * self._precision
        return scores

    def scale(self, batch: Array) -> Array:
        """Scale without centring: shifting a reward would change what it pays to stay alive."""
        return clipped(batch * self._precision).astype(np.float32)

    @functools.cached_property
    def _centre(self) -> Array:
        return self.mean.astype(np.float32)

    @functools.cached_property
    def _precision(self) -> Array:
        epsilon: Array | float = _EPSILON
        if self.version > 1:  # it must not drown an entry that is small by nature
            epsilon = np.where(self.has_varied, np.minimum(_EPSILON, self.variance / 100), _EPSILON)
        return np.asarray(1 / np.sqrt(self.variance + epsilon), np.float32)


def clipped(scores: Array) -> Array:
    within: Array = np.minimum(np.maximum(scores, _LOW), _HIGH)  # faster than np.clip
    return within


@dataclass(frozen=True)
class ObservationStatistics:
    """A normaliser for the observations' `VECTOR`, and one for each standardised image."""

    features: Features
    normalizers: dict[str, Normalizer]

    @classmethod
    def blank(cls, features: Features) -> Self:
        sizes = {key: int(np.prod(x.shape)) for key, x in features.standardized_images.items()}
        sizes[VECTOR], version = features.size, features.spaces.version
        return cls(features, {key: Normalizer.blank(n, version) for key, n in sizes.items()})

    @classmethod
    def from_weights(cls, features: Features, weights: Arrays) -> Self:
        keys, version = (*features.standardized_images, VECTOR), features.spaces.version
        loaded = {key: Normalizer.from_weights(weights, _prefix(key), version) for key in keys}
        return cls(features, loaded)

    def weights(self) -> Arrays:
        parts = (normalizer.weights(_prefix(key)) for key, normalizer in self.normalizers.items())
        return {name: array for part in parts for name, array in part.items()}

    def inputs(self, observation: Arrays, limit: Callable[[Array], Array]) -> Arrays:
        """Return `Features.inputs` as standard scores of float32, which `limit` has bounded."""
        features = self.features
        inputs = features.pictures(observation) if features.images else {}
        for key, image in features.standardized_images.items():
            inputs[key] = self.scores(observation, key, limit).reshape(-1, *image.shape)
        if features.size:
            inputs[VECTOR] = self.scores(observation, VECTOR, limit)
        return inputs

    def scores(self, observation: Arrays, key: str, limit: Callable[[Array], Array]) -> Array:
        scores = self.normalizers[key].scores(self.features.rows(observation, key))
        return limit(scores).astype(np.float32, copy=False)

    def including(
        self, batches: Sequence[Arrays], outliers: Outliers, communicator: Communicator = ALONE
    ) -> Self:
        """Return the statistics that also cover every rank's batches, less their outliers."""
        ends = np.cumsum([len(batch[self.features.spaces.leaves[0].name]) for batch in batches])
        normalizers = dict(self.normalizers)
        for key, rows in self.cleaned(batches, outliers, communicator).items():
            image = self.features.standardized_images.get(key)
            edges = np.arange(_IMAGES_AT_ONCE, len(rows), _IMAGES_AT_ONCE) if image else ends[:-1]
            for piece in np.split(rows, edges):
                normalizers[key] = normalizers[key].including(piece, communicator)
        return replace(self, normalizers=normalizers)

    def cleaned(
        self, batches: Sequence[Arrays], outliers: Outliers, communicator: Communicator = ALONE
    ) -> Arrays:
        """Return each normaliser's rows, with outliers replaced, counted and reported."""
        cleaned, most = {}, 0
        for key, normalizer in self.normalizers.items():
            parts = [self.features.rows(batch, key) for batch in batches]
            rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
            name = functools.partial(self.features.column_name, key)
            cleaned[key], count = outliers.cleaned(rows, normalizer.std, name)
            most = max(most, count)
        outliers.count += sum(communicator.gather(most))
        return cleaned


class RewardScaler:
    """Divides rewards by the running standard deviation of the discounted return."""

    def __init__(
        self, gamma: float, count: int, communicator: Communicator, version: int, outliers: Outliers
    ) -> None:
        """`count` is the number of environments on all ranks."""
        self._gamma, self._count = gamma, count
        self._communicator, self._outliers = communicator, outliers
        self._normalizer = Normalizer.blank(1, version)
        self._running = np.zeros(len(communicator.share(count)))

    def scaled(self, segment: Segment) -> Array:
        """Update the scale with the segment's rewards, and return them scaled, `[time, env]`."""
        reward, outliers = segment["reward"], self._outliers
        outliers.observe_rewards(np.concatenate(self._communicator.gather(reward), axis=1))
        limited = outliers.limited(reward)
        returns = running_returns(limited, segment["first"], self._running, self._gamma)
        self._running = returns[-1]
        self._normalizer = self._normalizer.including(returns.reshape(-1, 1), self._communicator)
        return self._normalizer.scale(reward)

    def weights(self) -> Arrays:
        return self._normalizer.weights("return")

    def state(self) -> Array:
        """Return the discounted return so far of each episode in progress, on all ranks."""
        return np.concatenate(self._communicator.gather(self._running))

    def load(self, weights: Arrays, state: Array | None) -> None:
        self._normalizer = Normalizer.from_weights(weights, "return", self._normalizer.version)
        if state is not None:
            on_all_ranks = np.broadcast_to(state, self._count)
            self._running = on_all_ranks[self._communicator.share(self._count)]


class RunningNormalization:
    """A trainer's statistics, which start from the prefill and follow what it collects."""

    def __init__(self, features: Features, experience: Experience, gamma: float | None) -> None:
        """Without a `gamma`, it keeps no statistics of the rewards."""
        self._features, self._communicator = features, experience.communicator
        version = features.spaces.version
        self.outliers = Outliers(version)
        self.rewards = None
        if gamma is not None:
            count = experience.count
            self.rewards = RewardScaler(gamma, count, self._communicator, version, self.outliers)
        self._statistics = ObservationStatistics.blank(features)
        self._pending: list[Arrays] = []  # episodes of the prefill; every rank is given all of them
        self._pending_rows = 0
        self._is_loaded = False

    def statistics(self) -> ObservationStatistics:
        if self._pending:
            self._statistics = self._statistics.including(self._pending, self.outliers)
            self._pending, self._pending_rows = [], 0
        return self._statistics

    def prefill(self, episode: Arrays) -> None:
        if self._is_loaded:  # a random policy's states would shift what trained weights expect
            return
        self._pending.append(episode)
        self._pending_rows += len(episode[self._features.spaces.leaves[0].name])
        if self._pending_rows >= _PREFILL_ROWS:
            self.statistics()

    def observe(self, observation: Arrays) -> None:
        """Update the statistics with every rank's observations, `[row, ...]`."""
        old = self.statistics()
        self._statistics = old.including([observation], self.outliers, self._communicator)

    def weights(self) -> Arrays:
        return self.statistics().weights() | (self.rewards.weights() if self.rewards else {})

    def state(self) -> State:
        self.statistics()  # which counts the prefill's outliers
        running = self.rewards.state() if self.rewards else None
        return {"running_return": running, "outliers": self.outliers.state()}

    def load(self, weights: Arrays, state: State | None) -> None:
        self._statistics = ObservationStatistics.from_weights(self.statistics().features, weights)
        self._is_loaded = True
        if self.rewards:
            self.rewards.load(weights, None if state is None else state["running_return"])
        if state is not None:
            self.outliers.load(state.get("outliers"))


def running_returns(reward: Array, first: Array, before: Array, gamma: float) -> Array:
    """Return each episode's discounted rewards so far, `[time, env]`, from `before [env]`."""
    returns = np.empty_like(reward)
    carried = np.where(first, 0, gamma)
    for time in range(len(reward)):
        returns[time] = before = reward[time] + carried[time] * before
    return returns


def _prefix(key: str) -> str:
    """Return the prefix of a normaliser's weights."""
    return "observation" if key == VECTOR else f"observation.{key}"
