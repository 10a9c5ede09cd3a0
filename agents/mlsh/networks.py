"""An actor and a critic in one flat vector. Several such vectors, stacked, are a cohort's."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from rollyard.agents.mlsh.config import MLSHConfig
from rollyard.agents.nn.features import VECTOR, Features
from rollyard.agents.nn.layers import NUMPY, Tensor
from rollyard.agents.nn.normalization import Statistics
from rollyard.agents.nn.sampling import head_shape
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.spaces import Spaces

Tower = Literal["actor", "critic"]
_LAST_NORMS = {"actor": 0.01, "critic": 1.0}  # a small last layer starts the policy near uniform
_LEAST_VARIANCE = 0.01  # or a rare one-hot entry would dwarf the rest
_MOST_DEVIATIONS = 5
_RAW_SIZES = (1e-3, 30)  # of the entries that a master can read as they are


@dataclass(frozen=True)
class Network:
    inputs: int
    hidden: tuple[int, ...]
    action: tuple[int, ...]
    """`(size,)` of a Gaussian's mean, or `(part, option)` of logits."""

    @property
    def gaussian(self) -> bool:
        return len(self.action) == 1

    @cached_property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """In the vector's order. Each has two axes, so that a stack of them broadcasts."""
        shapes = {}
        for tower, outputs in (("actor", math.prod(self.action)), ("critic", 1)):
            for layer, shape in enumerate(itertools.pairwise((self.inputs, *self.hidden, outputs))):
                shapes[f"{tower}.{layer}.kernel"] = shape
                shapes[f"{tower}.{layer}.bias"] = (1, shape[1])
        return shapes | ({"log_std": (1, self.action[0])} if self.gaussian else {})

    def initial(self, rng: np.random.Generator) -> Array:
        weights = {name: np.zeros(shape, np.float32) for name, shape in self.shapes.items()}
        for tower, last in _LAST_NORMS.items():
            for layer, norm in enumerate([*(1.0 for _ in self.hidden), last]):
                kernel = weights[f"{tower}.{layer}.kernel"]
                drawn = rng.normal(size=kernel.shape)
                kernel[:] = norm * drawn / np.linalg.norm(drawn, axis=0)
        return self.flatten(weights)

    def flatten(self, weights: Arrays, prefix: str = "") -> Array:
        arrays = [weights[prefix + name] for name in self.shapes]
        return np.concatenate([x.reshape(*x.shape[:-2], -1) for x in arrays], axis=-1)

    def unflatten(
        self, parameters: Tensor, prefix: str = "", ops: Any = NUMPY
    ) -> dict[str, Tensor]:
        cuts = list(itertools.accumulate(map(math.prod, self.shapes.values())))[:-1]
        pieces = zip(self.shapes.items(), ops.split(parameters, cuts, axis=-1), strict=True)
        lead = tuple(parameters.shape[:-1])
        return {prefix + name: ops.reshape(x, lead + shape) for (name, shape), x in pieces}

    def run(self, weights: dict[str, Tensor], tower: Tower, x: Tensor, ops: Any = NUMPY) -> Tensor:
        """On `[row, input]` or, with stacked weights, on `[member, row, input]`."""
        for layer in range(len(self.hidden) + 1):
            x = ops.tanh(x) if layer else x
            x = x @ weights[f"{tower}.{layer}.kernel"] + weights[f"{tower}.{layer}.bias"]
        return x


class Members:
    """Stacked networks in NumPy, for rows that each belong to one of them."""

    def __init__(self, network: Network, parameters: Array) -> None:
        self._network = network
        self.weights = network.unflatten(parameters)
        self._each = [{k: x[i] for k, x in self.weights.items()} for i in range(len(parameters))]

    def run(self, tower: Tower, member: Array, x: Array) -> Array:
        network, present = self._network, set(member.tolist())
        if len(present) == 1:
            only: Array = network.run(self._each[present.pop()], tower, x)
            return only
        width = math.prod(network.action) if tower == "actor" else 1
        outputs = np.empty((len(x), width), np.float32)
        for index in present:
            rows = member == index
            outputs[rows] = network.run(self._each[index], tower, x[rows])
        return outputs


class MLSHNetworks:
    def __init__(self, config: MLSHConfig, spaces: Spaces) -> None:
        self.config, self.spaces = config, spaces
        self.features = features = Features(spaces)
        self.subpolicy = Network(features.size, config.net_arch, head_shape(spaces))
        self.master = Network(features.size, config.net_arch, (1, config.num_subs))


class MLSHInputs:
    """The same for acting and for learning."""

    def __init__(self, design: MLSHNetworks, statistics: Statistics) -> None:
        self._features, spaces = design.features, design.spaces
        normalizer = statistics.normalizers[VECTOR]
        variance = np.maximum(normalizer.variance, _LEAST_VARIANCE)
        asked = design.config.normalize_master_input or spaces.wants_normalized_observations
        self._for_master = np.full(design.features.size, asked)
        """Which entries the masters read standardised."""
        if spaces.version > 1:
            is_measured = design.features.float_columns() & normalizer.has_varied
            variance = np.where(is_measured, normalizer.variance, variance)
            size = np.hypot(normalizer.mean, normalizer.spread)
            self._for_master |= (is_measured & (size < _RAW_SIZES[0])) | (size > _RAW_SIZES[1])
        floored = {VECTOR: replace(normalizer, variance=variance)}
        self._statistics = replace(statistics, normalizers=floored)
        self._is_any_for_master = self._for_master.any()

    def __call__(self, observation: Arrays) -> tuple[Array, Array]:
        """The masters' and the sub-policies', each `[row, input]`."""
        raw = self._features.vector(observation)
        scores = self._statistics.scores(observation, VECTOR, _clipped)
        return np.where(self._for_master, scores, raw) if self._is_any_for_master else raw, scores


def _clipped(scores: Array) -> Array:
    return scores.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
