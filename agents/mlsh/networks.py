"""An actor and a critic in one flat vector. Several such vectors, stacked, are a cohort's."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from rollyard.agents.nn.layers import NUMPY, Tensor
from rollyard.core.protocols import Array, Arrays

Tower = Literal["actor", "critic"]
_LAST_NORMS = {"actor": 0.01, "critic": 1.0}  # a small last layer starts the policy near uniform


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
