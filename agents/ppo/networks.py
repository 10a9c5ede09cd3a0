"""The actor and the critic. They share nothing, so they can learn on two cores at once."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from rollyard.agents.nn import backend, distributions
from rollyard.agents.nn.backend import Tensor
from rollyard.agents.nn.encoders import encode_image
from rollyard.agents.nn.flat import FlatModel
from rollyard.agents.ppo.policy import Architecture
from rollyard.core.protocols import Array, Arrays
from rollyard.core.seeds import derive

# A small last layer starts the policy near uniform.
_GAINS = {"action.kernel": 0.01, "value.kernel": 1.0}


class LogStd(layers.Layer):  # type: ignore[misc]
    """A Gaussian's log standard deviation: learned, and the same in every state."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.log_std = self.add_weight(shape[-1:], "zeros", name="log_std")

    def call(self, mean: Tensor) -> Tensor:
        return ops.zeros_like(mean) + self.log_std


class ActorNetwork(FlatModel):
    def __init__(self, architecture: Architecture) -> None:
        inputs, features = _tower(architecture, "actor")
        outputs = {"head": layers.Dense(math.prod(architecture.action), name="action")(features)}
        if architecture.gaussian:
            outputs["log_std"] = LogStd(name="spread")(outputs["head"])
        super().__init__(keras.Model(inputs, outputs))
        self._architecture = architecture
        self._head = backend.compiled(
            lambda parameters, inputs: self(parameters, inputs)["head"],
            convolutional=bool(architecture.images),
        )

    def head(self, weights: Arrays) -> Callable[[Arrays], Array]:
        """From inputs to the Gaussian's mean or to flat logits, `[batch, ...]`."""
        return functools.partial(self._head, ops.convert_to_tensor(self.flatten(weights)))

    def judge(self, parameters: Tensor, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The log-probability of the batch's actions, and the policy's entropy; each `[row]`."""
        out, shape = self(parameters, batch["inputs"]), self._architecture.action
        if self._architecture.gaussian:
            return distributions.gaussian(out["head"], out["log_std"], batch["action"])
        logits, action = (
            ops.reshape(out["head"], (-1, *shape)),
            ops.one_hot(batch["action"], shape[1]),
        )
        return distributions.categorical(logits, batch["allowed"], action)


class CriticNetwork(FlatModel):
    def __init__(self, architecture: Architecture) -> None:
        inputs, features = _tower(architecture, "critic")
        super().__init__(keras.Model(inputs, layers.Dense(1, name="value")(features)))

    def value(self, parameters: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        return ops.squeeze(self(parameters, inputs), axis=1)


@functools.cache
def actor_for(architecture: Architecture) -> ActorNetwork:
    """A network holds no weights, so one serves every policy of its shape, compiled once."""
    return ActorNetwork(architecture)


def initial_parameters(network: FlatModel, seed: int, log_std: float) -> Array:
    def initial(name: str, shape: tuple[int, ...]) -> Array:
        if not name.endswith(".kernel"):
            return np.full(shape, log_std if name == "spread.log_std" else 0, np.float32)
        gain = _GAINS.get(name, math.sqrt(2))
        return np.asarray(keras.initializers.Orthogonal(gain, derive(seed, name))(shape))

    return network.flatten({name: initial(name, shape) for name, shape in network.shapes.items()})


def _tower(architecture: Architecture, name: str) -> tuple[dict[str, Tensor], Tensor]:
    """A model's inputs, and its last hidden layer."""
    inputs, encoded = {}, []
    for index, image in enumerate(architecture.images):
        key = f"image_{index}"
        inputs[key] = keras.Input(image.shape, name=key)
        encoded.append(encode_image(inputs[key], image, f"{name}_{key}"))
    if architecture.vector:
        inputs["vector"] = keras.Input((architecture.vector,), name="vector")
        encoded.append(inputs["vector"])
    x = layers.Concatenate()(encoded) if len(encoded) > 1 else encoded[0]
    for index, width in enumerate(architecture.hidden):
        x = layers.Dense(width, architecture.activation, name=f"{name}_{index}")(x)
    return inputs, x
