"""The actor and the critic. They share image encoders, and nothing else."""

import functools
import math
from collections.abc import Callable

import keras
import numpy as np
from keras import layers, ops

from rollyard.agents import backend
from rollyard.agents.backend import Tensor
from rollyard.agents.encoders import encode_image
from rollyard.agents.flat import FlatModel
from rollyard.agents.ppo.policy import Architecture
from rollyard.core.protocols import Array, Arrays
from rollyard.core.seeds import derive

# A small last layer starts the policy near uniform.
_GAINS = {"action.kernel": 0.01, "value.kernel": 1.0}


class Spread(layers.Layer):  # type: ignore[misc]
    """A Gaussian's log standard deviation: learned, and the same in every state."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.log_std = self.add_weight(shape[-1:], "zeros", name="log_std")

    def call(self, mean: Tensor) -> Tensor:
        return ops.zeros_like(mean) + self.log_std


class ActorCritic(FlatModel):
    """Gives `action` (a mean or flat logits), `value` and, for a Gaussian, `log_std`."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(_model(architecture))
        self.architecture = architecture
        self._act = backend.compiled(
            lambda parameters, inputs: self(parameters, inputs)["action"],
            convolutional=bool(architecture.images),
        )

    def actor(self, parameters: Array) -> Callable[[Arrays], Array]:
        return functools.partial(self._act, ops.convert_to_tensor(parameters))

    def initial_parameters(self, seed: int, log_std: float) -> Array:
        def initial(name: str, shape: tuple[int, ...]) -> Array:
            if not name.endswith(".kernel"):
                return np.full(shape, log_std if name == "spread.log_std" else 0, np.float32)
            gain = _GAINS.get(name, math.sqrt(2))
            return np.asarray(keras.initializers.Orthogonal(gain, derive(seed, name))(shape))

        return self.flatten({name: initial(name, shape) for name, shape in self.shapes.items()})


@functools.cache
def network_for(architecture: Architecture) -> ActorCritic:
    """A network holds no weights, so one serves every policy of its shape, compiled once."""
    return ActorCritic(architecture)


def _model(architecture: Architecture) -> keras.Model:
    inputs, encoded = {}, []
    for index, image in enumerate(architecture.images):
        name = f"image_{index}"
        inputs[name] = keras.Input(image.shape, name=name)
        encoded.append(encode_image(inputs[name], image, f"encoder_{index}"))
    if architecture.vector:
        inputs["vector"] = keras.Input((architecture.vector,), name="vector")
        encoded.append(inputs["vector"])
    features = layers.Concatenate()(encoded) if len(encoded) > 1 else encoded[0]

    def tower(name: str) -> Tensor:
        x = features
        for index, width in enumerate(architecture.hidden):
            x = layers.Dense(width, architecture.activation, name=f"{name}_{index}")(x)
        return x

    outputs = {
        "action": layers.Dense(math.prod(architecture.action), name="action")(tower("actor")),
        "value": layers.Dense(1, name="value")(tower("critic")),
    }
    if architecture.gaussian:
        outputs["log_std"] = Spread(name="spread")(outputs["action"])
    return keras.Model(inputs, outputs)
