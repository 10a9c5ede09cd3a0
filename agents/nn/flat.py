"""A Keras model as a pure function of one flat vector of parameters."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from rollyard.agents.nn.backend import Tensor
from rollyard.core.protocols import Array, Arrays


class FlatModel:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.shapes: dict[str, tuple[int, ...]] = {
            ".".join(variable.path.split("/")[-2:]): tuple(variable.shape)
            for variable in model.trainable_variables
        }
        """By `layer.variable`, in the vector's order."""
        self._cuts = np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1].tolist()

    def __call__(self, parameters: Tensor, inputs: Any) -> Any:
        pieces = zip(ops.split(parameters, self._cuts), self.shapes.values(), strict=True)
        variables = [ops.reshape(piece, shape) for piece, shape in pieces]
        return self._model.stateless_call(variables, [], inputs)[0]

    def flatten(self, weights: Arrays) -> Array:
        return np.concatenate([weights[name].ravel() for name in self.shapes])

    def unflatten(self, parameters: Array) -> Arrays:
        pieces = zip(np.split(parameters, self._cuts), self.shapes.items(), strict=True)
        return {name: piece.reshape(shape) for piece, (name, shape) in pieces}
