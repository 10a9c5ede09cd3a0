"""Acting. A call into TensorFlow costs more than a small network does, so those run in NumPy."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rollyard.agents.nn.features import VECTOR, Features
from rollyard.agents.nn.normalization import Statistics
from rollyard.agents.nn.normalizer import clipped
from rollyard.agents.nn.sampling import drawn, head_shape
from rollyard.agents.ppo.config import PPOConfig
from rollyard.core.libraries import import_quietly
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.observations import Image
from rollyard.envs.spaces import Spaces

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class Architecture:
    """All that determines the network's shape."""

    vector: int
    images: tuple[Image, ...]
    hidden: tuple[int, ...]
    activation: str
    action: tuple[int, ...]
    """`(size,)` of a Gaussian's mean, or `(part, option)` of logits."""

    @property
    def gaussian(self) -> bool:
        return len(self.action) == 1


class PPOInputs:
    """Turns observations into the network's inputs, in the same way for acting and learning."""

    def __init__(self, config: PPOConfig, spaces: Spaces) -> None:
        self.spaces = spaces
        normalized = config.normalization(spaces).observations
        self.features = features = Features(spaces, (0, 1) if normalized else None)
        self.has_statistics = normalized and bool(features.size or features.standardized_images)
        self.architecture = Architecture(
            features.size, features.images, config.net_arch, config.activation, head_shape(spaces)
        )

    def __call__(self, observation: Arrays, statistics: Statistics) -> Arrays:
        if self.has_statistics:
            return statistics.inputs(observation, clipped)
        vector = {VECTOR: self.features.vector(observation)} if self.features.size else {}
        return self.features.pictures(observation) | vector


class PPOPolicy:
    def __init__(self, inputs: PPOInputs, weights: Arrays) -> None:
        architecture = inputs.architecture
        self._inputs, self._weights = inputs, weights
        self._statistics = Statistics.from_weights(inputs.features, weights)
        self._std = np.exp(weights["spread.log_std"]) if architecture.gaussian else None
        self._actor = (_keras_actor if architecture.images else _numpy_actor)(architecture, weights)

    def initial_state(self, batch: int) -> Arrays:
        return {}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        head = self._actor(self._inputs(observation, self._statistics))
        chance = None if deterministic else rng
        return drawn(self._inputs.spaces, observation, head, self._std, chance), state

    def graph(self, deterministic: bool) -> "ModelProto":
        from rollyard.agents.nn.onnx.tracing import traced

        twin = copy.copy(self)
        if self._inputs.architecture.images:
            twin._actor = _traced_actor(self._inputs.architecture, self._weights)
        return traced(twin.act, self._inputs.spaces, {}, deterministic)


def _numpy_actor(architecture: Architecture, weights: Arrays) -> Callable[[Arrays], Array]:
    names = [*(f"actor_{index}" for index in range(len(architecture.hidden))), "action"]
    *hidden, (kernel, bias) = [(weights[f"{n}.kernel"], weights[f"{n}.bias"]) for n in names]
    tanh = architecture.activation == "tanh"

    def actor(inputs: Arrays) -> Array:
        x = inputs["vector"]
        for hidden_kernel, hidden_bias in hidden:
            x = x.dot(hidden_kernel) + hidden_bias
            x = np.tanh(x) if tanh else np.maximum(x, 0)
        head: Array = x.dot(kernel) + bias
        return head

    return actor


def _keras_actor(architecture: Architecture, weights: Arrays) -> Callable[[Arrays], Array]:
    import_quietly("keras")
    from rollyard.agents.ppo.networks import actor_for

    return actor_for(architecture).head(weights)


def _traced_actor(architecture: Architecture, weights: Arrays) -> Callable[[Arrays], Array]:
    from rollyard.agents.nn.encoders import trace_image

    def actor(inputs: Arrays) -> Array:
        parts = [
            trace_image(inputs[f"image_{index}"], image, f"actor_image_{index}", weights)
            for index, image in enumerate(architecture.images)
        ]
        parts += [inputs["vector"]] if architecture.vector else []
        return _numpy_actor(architecture, weights)({"vector": np.concatenate(parts, axis=1)})

    return actor
