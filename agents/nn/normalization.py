"""The statistics by which agents standardise observations and scale rewards."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rollyard.agents.nn.features import VECTOR, Features
from rollyard.agents.nn.normalizer import Normalizer
from rollyard.agents.nn.outliers import Outliers
from rollyard.agents.nn.policy_gradient import running_returns
from rollyard.core.communicator import ALONE, Communicator
from rollyard.core.protocols import Array, Arrays, Segment

_IMAGES_AT_ONCE = 256  # bounds the memory that their variance takes
_PREFILL_ROWS = 500  # one short episode is too little to tell an outlier by


@dataclass(frozen=True)
class Statistics:
    """Of observations: a normaliser for the `VECTOR`, and one for each standardised image."""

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
        return cls(features, {k: Normalizer.from_weights(weights, _name(k), version) for k in keys})

    def weights(self) -> Arrays:
        parts = (normalizer.weights(_name(key)) for key, normalizer in self.normalizers.items())
        return {name: array for part in parts for name, array in part.items()}

    def inputs(self, observation: Arrays, limit: Callable[[Array], Array]) -> Arrays:
        """`vector` and `image_N`. Standard scores pass through `limit`, and become float32."""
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
        """With every rank's batches of observations, `[row, ...]`, less their outliers."""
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
        """The batches as each normaliser's rows. Outliers are replaced, counted and reported."""
        cleaned, most = {}, 0
        for key, normalizer in self.normalizers.items():
            parts = [self.features.rows(batch, key) for batch in batches]
            rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
            name = functools.partial(self.features.column_name, key)
            cleaned[key], count = outliers.cleaned(rows, normalizer.spread, name)
            most = max(most, count)
        outliers.count += sum(communicator.gather(most))
        return cleaned


class RunningStatistics:
    """A trainer's `Statistics`, which start from prefill and follow what it collects."""

    def __init__(self, features: Features, outliers: Outliers) -> None:
        self._statistics, self._outliers = Statistics.blank(features), outliers
        self._episodes: list[Arrays] = []
        self._waiting_rows = 0
        self._warm = False

    def current(self) -> Statistics:
        if self._episodes:  # every rank is given every episode
            self._statistics = self._statistics.including(self._episodes, self._outliers)
            self._episodes, self._waiting_rows = [], 0
        return self._statistics

    def load(self, weights: Arrays) -> None:
        self._statistics = Statistics.from_weights(self.current().features, weights)
        self._warm = True

    def prefill(self, episode: Arrays) -> None:
        if self._warm:  # a random policy's states would shift what trained weights expect
            return
        self._episodes.append(episode)
        self._waiting_rows += len(episode[self._statistics.features.spaces.leaves[0].name])
        if self._waiting_rows >= _PREFILL_ROWS:
            self.current()

    def observe(self, observation: Arrays, communicator: Communicator) -> None:
        self._statistics = self.current().including([observation], self._outliers, communicator)


class RewardScale:
    """Divides rewards by the running standard deviation of the discounted return."""

    def __init__(
        self, gamma: float, count: int, communicator: Communicator, version: int, outliers: Outliers
    ):
        """`count` is of all ranks' environments."""
        self._gamma, self._count, self._communicator, self._outliers = (
            gamma,
            count,
            communicator,
            outliers,
        )
        self._normalizer = Normalizer.blank(1, version)
        self._running = np.zeros(len(communicator.share(count)))

    def scaled(self, segment: Segment) -> Array:
        """The segment's rewards, `[time, env]`, once the scale has taken them in."""
        reward, outliers = segment["reward"], self._outliers
        outliers.see_rewards(np.concatenate(self._communicator.gather(reward), axis=1))
        limited = outliers.limited(reward)
        returns = running_returns(limited, segment["first"], self._running, self._gamma)
        self._running = returns[-1]
        self._normalizer = self._normalizer.including(returns.reshape(-1, 1), self._communicator)
        return self._normalizer.scale(reward)

    def weights(self) -> Arrays:
        return self._normalizer.weights("return")

    def running_returns(self) -> Array:
        """Of all ranks' episodes in progress."""
        return np.concatenate(self._communicator.gather(self._running))

    def load(self, weights: Arrays, running_returns: Array | None) -> None:
        self._normalizer = Normalizer.from_weights(weights, "return", self._normalizer.version)
        if running_returns is not None:
            everyones = np.broadcast_to(running_returns, self._count)
            self._running = everyones[self._communicator.share(self._count)]


def _name(key: str) -> str:
    """Of a normaliser's weights."""
    return "observation" if key == VECTOR else f"observation.{key}"
