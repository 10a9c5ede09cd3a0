"""The networks of MLSH's masters and sub-policies, and their inputs.

Each master and each sub-policy is an actor and a critic in one flat vector. An ensemble stacks the
vectors of its members.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from rollyard.agents.mlsh.config import MLSHConfig
from rollyard.agents.nn.features import VECTOR, Features
from rollyard.agents.nn.layers import (
    NUMPY,
    Layers,
    NumPyLayers,
    Shape,
    Tensor,
    Tensors,
    WeightLayout,
    WeightRecorder,
)
from rollyard.agents.nn.normalization import ObservationStatistics
from rollyard.agents.nn.sampling import head_shape
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.spaces import Spaces

Role: TypeAlias = Literal["actor", "critic"]
_LAST_NORMS: dict[Role, float] = {"actor": 0.01, "critic": 1.0}  # the policy starts near uniform
_LEAST_VARIANCE = 0.01  # or a rare one-hot entry would dwarf the rest
_MOST_DEVIATIONS = 5
_RAW_SIZES = (1e-3, 30)  # a master reads an entry unscaled if its size lies between these


@dataclass(frozen=True)
class MLSHActorCritic:
    """The forward passes of one master or sub-policy, with all that determines their shapes."""

    inputs: int
    widths: tuple[int, ...]
    head_shape: Shape

    @property
    def gaussian(self) -> bool:
        return len(self.head_shape) == 1

    def outputs(self, role: Role) -> int:
        return math.prod(self.head_shape) if role == "actor" else 1

    def forward(self, layers: Layers, role: Role, x: Tensor) -> Tensor:
        """`x` is `[row, input]` or, if the layers hold stacked weights, `[member, row, input]`."""
        x = layers.mlp(role, x, self.widths, "tanh")
        return layers.dense(f"{role}.{len(self.widths)}", x, self.outputs(role))

    @functools.cached_property
    def layout(self) -> WeightLayout:
        """Every weight has two axes, so that a stack of biases broadcasts over rows."""
        recorder = WeightRecorder(NUMPY)
        for role in _LAST_NORMS:
            self.forward(recorder, role, NUMPY.zeros((1, self.inputs)))
        shapes = recorder.shapes | ({"log_std": self.head_shape} if self.gaussian else {})
        return WeightLayout({name: (1, *shape)[-2:] for name, shape in shapes.items()})

    def initial_parameters(self, rng: np.random.Generator) -> Array:
        """Return a flat vector with normal kernels whose columns have a fixed norm."""
        weights = {name: np.zeros(shape, np.float32) for name, shape in self.layout.shapes.items()}
        for role, last in _LAST_NORMS.items():
            for layer, norm in enumerate([*(1.0 for _ in self.widths), last]):
                kernel = weights[f"{role}.{layer}.kernel"]
                drawn = rng.normal(size=kernel.shape)
                kernel[:] = norm * drawn / np.linalg.norm(drawn, axis=0)
        return self.layout.flatten(weights)


class Ensemble:
    """Networks of one shape with fixed weights, in NumPy. Each row is run by one member."""

    def __init__(self, network: MLSHActorCritic, parameters: Array) -> None:
        self._network = network
        self.weights = network.layout.unflatten(parameters)
        self._layers = [NumPyLayers(self.weights_of(i)) for i in range(len(parameters))]

    def weights_of(self, member: Tensor) -> Tensors:
        """Return one member's weights or, for an ONNX symbol `[row]`, each row's member's."""
        is_symbol = hasattr(member, "rows_of")
        return {k: member.rows_of(x) if is_symbol else x[member] for k, x in self.weights.items()}

    def run(self, role: Role, member: Array, x: Array) -> Array:
        network, present = self._network, set(member.tolist())
        if len(present) == 1:
            only: Array = network.forward(self._layers[present.pop()], role, x)
            return only
        outputs = np.empty((len(x), network.outputs(role)), np.float32)
        for index in present:
            rows = member == index
            outputs[rows] = network.forward(self._layers[index], role, x[rows])
        return outputs


class MLSHNetworks:
    """The networks of both levels, for a config and its spaces."""

    def __init__(self, config: MLSHConfig, spaces: Spaces) -> None:
        self.config, self.spaces = config, spaces
        self.features = features = Features(spaces)
        self.subpolicy = MLSHActorCritic(features.size, config.net_arch, head_shape(spaces))
        self.master = MLSHActorCritic(features.size, config.net_arch, (1, config.num_subs))


class MLSHInputs:
    """Turns observations into the inputs of both levels, alike for acting and for learning."""

    def __init__(self, networks: MLSHNetworks, statistics: ObservationStatistics) -> None:
        self._features, spaces = networks.features, networks.spaces
        normalizer = statistics.normalizers[VECTOR]
        variance = np.maximum(normalizer.variance, _LEAST_VARIANCE)
        asked = networks.config.normalize_master_input or spaces.wants_normalized_observations
        self._for_master = np.full(self._features.size, asked)
        """Which entries the masters read standardised."""
        if spaces.version > 1:
            is_measured = self._features.float_columns() & normalizer.has_varied
            variance = np.where(is_measured, normalizer.variance, variance)
            size = np.hypot(normalizer.mean, normalizer.std)
            self._for_master |= (is_measured & (size < _RAW_SIZES[0])) | (size > _RAW_SIZES[1])
        floored = {VECTOR: replace(normalizer, variance=variance)}
        self._statistics = replace(statistics, normalizers=floored)
        self._is_any_for_master = self._for_master.any()

    def __call__(self, observation: Arrays) -> tuple[Array, Array]:
        """Return the masters' inputs and the sub-policies' inputs, each `[row, input]`."""
        raw = self._features.vector(observation)
        scores = self._statistics.scores(observation, VECTOR, _clipped)
        return np.where(self._for_master, scores, raw) if self._is_any_for_master else raw, scores


def _clipped(scores: Array) -> Array:
    return scores.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
