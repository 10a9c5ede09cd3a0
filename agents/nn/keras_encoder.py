"""The user's Keras layer as a pure function of named weights."""

import contextlib
import math
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from gymnasium import spaces as gs
from keras import ops

from rollyard.agents.nn.features import VECTOR, Features
from rollyard.agents.nn.layers import UNTRAINED, Layers, Tensor, Tensors
from rollyard.core.errors import InputError
from rollyard.core.protocols import Arrays
from rollyard.envs.portable import nesting
from rollyard.envs.portable.builder import find_callable

_SEEDS = 2**22  # a weight is a float32, which holds such numbers and a few ranks' sums exactly


class KerasEncoder:
    """Every variable of the layer counts as a weight: batch statistics and dropout's seeds too."""

    def __init__(self, name: str, features: Features, seed: int = 0) -> None:
        self.name, self.features = name, features
        with _seeded(seed):
            self.layer = find_callable(name, "agent.encoder")(_space_of(features))
            if not isinstance(self.layer, keras.Layer):
                kind = type(self.layer).__name__
                raise InputError(f"agent.encoder: {name} must return a Keras layer, not a {kind}.")
            blank = {key: ops.zeros((2, *shape)) for key, shape in features.shapes.items()}
            self.blank_output = self.layer(self._observations(blank))
        self._trained = _named(self.layer.trainable_variables, "user.")
        self._untrained = _named(self.layer.non_trainable_variables, f"user{UNTRAINED}")
        self.variables = self._trained | self._untrained

    def weights(self) -> Arrays:
        """Return the values with which the layer was built."""
        return {
            key: np.atleast_1d(_as_weight(variable, variable.value))
            for key, variable in self.variables.items()
        }

    def initial_weights(self, seed: int) -> Arrays:
        return KerasEncoder(self.name, self.features, seed).weights()

    def __call__(self, layers: Layers, weights: Tensors, inputs: Tensors) -> Tensor:
        """While training, the layer's own losses and its changes of state join `layers.losses`."""

        def values(variables: dict[str, Any]) -> list[Tensor]:
            return [
                ops.cast(ops.reshape(weights[k], x.shape), x.dtype) for k, x in variables.items()
            ]

        before = list(map(ops.stop_gradient, values(self._untrained)))
        output, after, losses = self.layer.stateless_call(
            values(self._trained),
            before,
            self._observations(inputs),
            return_losses=True,
            training=layers.is_training,
        )
        if layers.is_training:
            layers.losses += [ops.cast(loss, "float32") for loss in losses]
            for (key, variable), new in zip(self._untrained.items(), after, strict=True):
                change = weights[key] - _as_weight(variable, new)
                layers.losses.append(ops.sum(ops.stop_gradient(change) * weights[key]))
        return ops.cast(output, "float32")

    def _observations(self, inputs: Tensors) -> Any:
        """Arrange a network's inputs as `_space_of` describes them."""
        features, start = self.features, 0
        leaves = {name: inputs[key] for key, name in features.image_leaves.items()}
        for name, shape in features.flat_shapes.items():
            end = start + math.prod(shape)
            if end == start:
                rows = ops.shape(next(iter(inputs.values())))[0]
                leaves[name] = ops.zeros((rows, *shape))
            else:
                leaves[name], start = ops.reshape(inputs[VECTOR][:, start:end], (-1, *shape)), end
        return features.spaces.nested(leaves)


def _space_of(features: Features) -> gs.Space[Any]:
    """The observation space, with a Box for what the layer gets of an image or a discrete leaf."""
    spaces = features.spaces

    def replaced(space: gs.Space[Any], path: nesting.Path) -> gs.Space[Any]:
        children = [(key, replaced(x, (*path, key))) for key, x in nesting.children(space)]
        if isinstance(space, gs.Dict):
            return gs.Dict(children)  # type: ignore[arg-type]
        if isinstance(space, gs.Tuple):
            return gs.Tuple(child for _, child in children)
        leaf = next(leaf for leaf in spaces.observed if leaf.path == path)
        if leaf.name in spaces.images:
            return gs.Box(0, 1, spaces.images[leaf.name].shape)
        return gs.Box(0, 1, features.flat_shapes[leaf.name]) if leaf.categories else space

    return replaced(spaces.observation, ())


def _named(variables: list[Any], prefix: str) -> dict[str, Any]:
    """By place, since Keras numbers a layer's name by all the layers of the process."""
    return {f"{prefix}{index}": variable for index, variable in enumerate(variables)}


def _as_weight(variable: Any, value: Tensor) -> Tensor:
    is_seed = variable.name == "seed_generator_state"
    return ops.cast(ops.mod(value, _SEEDS) if is_seed else value, "float32")


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras takes a layer's seeds from Python's generator. Both global ones are put back."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
