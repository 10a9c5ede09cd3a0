"""Turns observations, actions and rewards into the networks' inputs, for acting and learning."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rollyard.agents.dreamer.config import DreamerConfig
from rollyard.agents.nn.features import VECTOR, Features
from rollyard.agents.nn.layers import Tensor
from rollyard.agents.nn.normalization import Normalizer, ObservationStatistics
from rollyard.agents.nn.outliers import Outliers
from rollyard.agents.nn.sampling import allowed_options
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.actions import Choices, Continuous
from rollyard.envs.observations import Image, as_rows
from rollyard.envs.spaces import Spaces

_LEAST_VARIANCE = 1e-10
_LEAST_REWARD_SIZE = 0.1  # random play may have seen nothing but a small cost of living
_LEAST_REWARD_VARIANCE = 0.05  # or a reward that has not varied yet would outweigh all else
_LINEAR_SCORES = 5
_MOST_SCORES = 1e6
_IMAGE_SCORES = (-2, 2)  # which gives about the contrast of a photograph


@dataclass(frozen=True)
class Shapes:
    """All that the networks need to know of the spaces."""

    vector: int
    images: tuple[Image, ...]
    options: tuple[int, ...]
    """How many options each discrete part of an action has."""
    numbers: int
    """How many continuous entries an action has."""
    has_masks: bool = False
    """Whether the model predicts action masks. A run of formats 1 to 4 has no head for them."""

    @property
    def one_hot(self) -> int:
        """The length of an action's discrete parts, each one-hot and padded to the longest."""
        return len(self.options) * max(self.options, default=0)

    @property
    def action(self) -> int:
        """The length of an action's vector: its one-hot parts, and then its numbers."""
        return self.one_hot + self.numbers

    def split(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return the discrete and the continuous columns of an action's vector or of a head."""
        if self.options and self.numbers:
            return columns[..., : self.one_hot], columns[..., self.one_hot :]
        return (columns, None) if self.options else (None, columns)

    @property
    def named_images(self) -> dict[str, Image]:
        return {f"image_{index}": image for index, image in enumerate(self.images)}

    @property
    def observation(self) -> dict[str, tuple[int, ...]]:
        """The shape of one row of each of the observation's inputs."""
        images = {key: image.shape for key, image in self.named_images.items()}
        return images | ({VECTOR: (self.vector,)} if self.vector else {})


@dataclass(frozen=True)
class DreamerInputs:
    """The scales of observations and rewards, which are fitted once, before the first update."""

    config: DreamerConfig
    spaces: Spaces
    statistics: ObservationStatistics
    reward_size: float
    reward_variance: float = 1.0
    """Of the rewards, once they are divided by `reward_size`."""

    @classmethod
    def blank(cls, config: DreamerConfig, spaces: Spaces) -> Self:
        return cls(config, spaces, ObservationStatistics.blank(_features(config, spaces)), 1.0)

    @classmethod
    def trained(cls, config: DreamerConfig, spaces: Spaces, weights: Arrays) -> Self:
        statistics = ObservationStatistics.from_weights(_features(config, spaces), weights)
        variance = float(weights.get("reward.variance", 1))  # which formats 1 to 4 lack
        return cls(config, spaces, statistics, weights["reward.size"].item(), variance)

    @property
    def features(self) -> Features:
        return self.statistics.features

    @property
    def is_fitted(self) -> bool:
        return bool(self.statistics.normalizers[VECTOR].count)

    @property
    def shapes(self) -> Shapes:
        choices, continuous = self.spaces.choices, self.spaces.continuous
        options = tuple(choices.sizes.tolist()) if choices else ()
        numbers = continuous.size if continuous else 0
        has_masks = bool(self.spaces.mask) and self.spaces.version > 1
        return Shapes(self.features.size, self.features.images, options, numbers, has_masks)

    def weights(self) -> Arrays:
        reward = {"reward.size": self.reward_size, "reward.variance": self.reward_variance}
        return self.statistics.weights() | {name: np.array(x) for name, x in reward.items()}

    def fitted(self, pieces: Iterable[Arrays], outliers: Outliers) -> Self:
        """Fit the scales to these rows. They stay fixed, as the model's targets must."""
        seen, total, squares, largest = ObservationStatistics.blank(self.features), 0.0, 0.0, 0.0
        for rows in pieces:
            seen = seen.including([rows], outliers)
            reward = self._squashed(outliers.limited(rows["reward"])).astype(np.float64)
            squares, largest = squares + float(reward @ reward), max(largest, np.abs(reward).max())
            total += float(reward.sum())
        count = seen.normalizers[VECTOR].count
        # A rare reward must not become a huge one.
        size = max(math.sqrt(squares / count), largest / 10, _LEAST_REWARD_SIZE)
        variance = (squares / count - (total / count) ** 2) / size**2
        normalizers = dict(seen.normalizers)
        for index, image in enumerate(self.spaces.images.values()):
            if (key := f"image_{index}") in normalizers:
                normalizers[key] = _pooled_if_pixels(normalizers[key], image)
        normalizers = {key: _unit_if_constant(x) for key, x in normalizers.items()}
        return replace(
            self,
            statistics=replace(seen, normalizers=normalizers),
            reward_size=float(size) if self.config.normalization(self.spaces).rewards else 1.0,
            reward_variance=max(float(variance), _LEAST_REWARD_VARIANCE),
        )

    def observation(self, leaves: Arrays) -> Arrays:
        """Return `vector` and `image_N`, each `[row, ...]`. Bytes are scaled on the device."""
        if self.config.normalization(self.spaces).observations:
            limit = _capped if self.spaces.version > 1 else _compressed
            return self.statistics.inputs(leaves, limit)
        return self.features.inputs(leaves)

    def action(self, chosen: Array) -> Array:
        actions = self.spaces.actions
        if isinstance(actions, Continuous):
            return chosen.astype(np.float32)
        if isinstance(actions, Choices):
            return _one_hot(chosen, actions)
        indices, numbers = actions.split(chosen.astype(np.float32))
        return actions.join(_one_hot(indices.astype(np.int64), actions.choices), numbers)

    def batch(self, sequences: Arrays) -> Arrays:
        """Turn the replay's sequences `[time, batch, ...]` into a batch `[time * batch, ...]`."""
        rows = as_rows(sequences)
        batch = {
            **self.observation(rows),
            "action": self.action(rows["action"]),
            "reward": self._squashed(rows["reward"])[:, None] / np.float32(self.reward_size),
            "continues": (~rows["terminated"])[:, None].astype(np.float32),
            "not_first": (~rows["first"])[:, None].astype(np.float32),
            "reward_variance": np.array(self.reward_variance, np.float32),
        }
        if self.shapes.has_masks:
            allowed = allowed_options(self.spaces, rows)
            batch["allowed"] = allowed.reshape(len(allowed), -1).astype(np.float32)
        return batch

    def _squashed(self, reward: Array) -> Array:
        return np.tanh(reward) if self.config.clip_rewards == "tanh" else reward


def _one_hot(indices: Array, choices: Choices) -> Array:
    one_hot: Array = indices[..., None] == np.arange(choices.options.shape[1])
    return one_hot.reshape(len(indices), -1).astype(np.float32)


def _features(config: DreamerConfig, spaces: Spaces) -> Features:
    return Features(spaces, _IMAGE_SCORES if config.normalization(spaces).observations else None)


def _pooled_if_pixels(seen: Normalizer, image: Image) -> Normalizer:
    """A channel's pixels share a variance, or those that rarely change would dominate the loss.

    Other bounds than a picture's suggest a table, whose cells may each have their own scale.
    """
    if image.low < -1 or image.high > 255:
        return seen
    variance = seen.variance.reshape(-1, image.shape[-1])
    return replace(seen, variance=np.tile(variance.mean(axis=0), len(variance)))


def _unit_if_constant(seen: Normalizer) -> Normalizer:
    """Leave an entry unscaled if it has not varied yet."""
    has_varied = seen.has_varied if seen.version > 1 else seen.variance >= _LEAST_VARIANCE
    return replace(seen, variance=np.where(has_varied, seen.variance, 1))


def _capped(scores: Array) -> Array:
    """Compress the scores, and keep them small enough for an outlier not to dominate a loss."""
    return _compressed(scores.clip(-_MOST_SCORES, _MOST_SCORES))


def _compressed(scores: Array) -> Array:
    """Make large scores grow logarithmically. A clip would hide all that random play never saw."""
    near = np.minimum(np.maximum(scores, -_LINEAR_SCORES), _LINEAR_SCORES)
    compressed: Array = near + np.sign(scores) * np.log1p(np.abs(scores - near))
    return compressed
