"""From observations, actions and rewards to what the networks read, for acting and learning."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rollyard.agents.dreamer.config import DreamerConfig
from rollyard.agents.features import Features, Image
from rollyard.agents.normalizer import Normalizer
from rollyard.agents.replay import Layout
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.actions import Continuous
from rollyard.envs.spaces import Spaces

_LEAST_VARIANCE = 1e-10
_LEAST_REWARD_SIZE = 0.1  # random play may have seen nothing but a small cost of living
_LINEAR_SCORES = 5


@dataclass(frozen=True)
class Shapes:
    """All that the networks need to know of the spaces."""

    vector: int
    images: tuple[Image, ...]
    options: tuple[int, ...]
    """How many options each part of a discrete action has. Empty for a continuous one."""
    action: int
    """The length of an action's vector: its parts one-hot, each padded to the longest."""


def row_layout(spaces: Spaces) -> Layout:
    actions = spaces.actions
    if isinstance(actions, Continuous):
        action: Layout = {"action": ((actions.size,), np.dtype(np.float32))}
    else:
        action = {"action": (actions.options.shape[:1], np.dtype(np.int32))}
    return {**{leaf.name: (leaf.shape, leaf.dtype) for leaf in spaces.leaves}, **action}


@dataclass(frozen=True)
class Inputs:
    config: DreamerConfig
    spaces: Spaces
    features: Features
    normalizer: Normalizer
    reward_size: float

    @classmethod
    def blank(cls, config: DreamerConfig, spaces: Spaces) -> Self:
        features = Features(spaces)
        return cls(config, spaces, features, Normalizer.blank(features.size), 1.0)

    @classmethod
    def trained(cls, config: DreamerConfig, spaces: Spaces, weights: Arrays) -> Self:
        normalizer = Normalizer.from_weights(weights, "observation")
        return cls(config, spaces, Features(spaces), normalizer, weights["reward.size"].item())

    @property
    def shapes(self) -> Shapes:
        features, actions = self.features, self.spaces.actions
        if isinstance(actions, Continuous):
            return Shapes(features.size, features.images, (), actions.size)
        options = tuple(actions.options.sum(axis=1).tolist())
        return Shapes(features.size, features.images, options, actions.options.size)

    def weights(self) -> Arrays:
        return {**self.normalizer.weights("observation"), "reward.size": np.array(self.reward_size)}

    def fitted(self, pieces: Iterable[Arrays]) -> Self:
        """With the scales of these rows. They stay fixed, as the model's targets must."""
        seen, squares, largest = Normalizer.blank(self.features.size), 0.0, 0.0
        for rows in pieces:
            seen = seen.including(self.features.vector(rows))
            reward = self._squashed(rows["reward"]).astype(np.float64)
            squares, largest = squares + float(reward @ reward), max(largest, np.abs(reward).max())
        # What has not varied yet keeps its own scale, and a rare reward does not become a huge one.
        variance = np.where(seen.variance < _LEAST_VARIANCE, 1, seen.variance)
        size = max(math.sqrt(squares / seen.count), largest / 10, _LEAST_REWARD_SIZE)
        return replace(self, normalizer=replace(seen, variance=variance), reward_size=float(size))

    def observation(self, leaves: Arrays) -> Arrays:
        """`vector` and `image_N`, each `[row, ...]`. Images are scaled on the device."""
        inputs = self.features.pictures(leaves)
        if self.features.size:
            vector = self.features.vector(leaves)
            inputs["vector"] = (
                _tamed(self.normalizer.scores(vector)) if self.config.normalize else vector
            )
        return inputs

    def action(self, chosen: Array) -> Array:
        actions = self.spaces.actions
        if isinstance(actions, Continuous):
            return chosen.astype(np.float32)
        one_hot: Array = chosen[..., None] == np.arange(actions.options.shape[1])
        return one_hot.reshape(len(chosen), -1).astype(np.float32)

    def batch(self, sequences: Arrays) -> Arrays:
        """From `[time, batch, ...]` of the replay to `[time * batch, ...]`."""
        rows = {
            name: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for name, x in sequences.items()
        }
        return {
            **self.observation(rows),
            "action": self.action(rows["action"]),
            "reward": self._squashed(rows["reward"])[:, None] / np.float32(self.reward_size),
            "goes_on": (~rows["terminated"])[:, None].astype(np.float32),
            "follows": (~rows["first"])[:, None].astype(np.float32),
        }

    def _squashed(self, reward: Array) -> Array:
        return np.tanh(reward) if self.config.clip_rewards == "tanh" else reward


def _tamed(scores: Array) -> Array:
    """Far out they grow by their logarithm. A clip would hide all that random play never saw."""
    near = np.minimum(np.maximum(scores, -_LINEAR_SCORES), _LINEAR_SCORES)
    tamed: Array = near + np.sign(scores) * np.log1p(np.abs(scores - near))
    return tamed
