"""The features extractor that `agent.encoder` names. It learns in Keras, and acts as ONNX.

Its graph is stored among the weights, so a policy needs neither the user's code nor Keras.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from rollyard.agents.nn.layers import NUMPY, Layers, NumPyLayers, Shape, Tensor, Tensors
from rollyard.core.errors import InputError
from rollyard.core.keras_import import import_quietly
from rollyard.core.libraries import require_extra
from rollyard.core.protocols import Arrays
from rollyard.core.seeds import derive
from rollyard.envs.spaces import Spaces

if TYPE_CHECKING:
    from onnx import ModelProto

    from rollyard.agents.nn.keras_encoder import KerasEncoder

Extra = TypeVar("Extra")
GRAPH = "encoder.onnx"
"""The weight that holds the bytes of the graph."""


@dataclass(frozen=True)
class UserEncoder:
    """A network `NAME` that uses it holds the encoder's weights as `NAME.user.KEY`."""

    graph: bytes
    """Its inputs are those of `Features.shapes`, and each weight as `user.KEY`."""
    layer: "KerasEncoder | None" = None
    """Only a trainer has it."""

    @classmethod
    def built(cls, name: str | None, spaces: Spaces) -> Self | None:
        """Import and check the user's function. Raises InputError if its layer cannot be used."""
        if name is None:
            return None
        require_extra("onnx", "agent.encoder", "onnx", "onnxruntime", "tf2onnx")
        import_quietly("rollyard.agents.nn.encoder_export")
        from rollyard.agents.nn.encoder_export import checked_encoder

        return cls(*checked_encoder(name, spaces))

    @classmethod
    def stored_in(cls, weights: Arrays) -> Self | None:
        return cls(weights[GRAPH].tobytes()) if GRAPH in weights else None

    @functools.cached_property
    def shapes(self) -> dict[str, Shape]:
        ports = [port for port in _parsed(self.graph).graph.input if port.name.startswith("user.")]
        return {port.name: _shape_of(port) for port in ports}

    def weights(self) -> Arrays:
        """What a trainer stores beside the weights of its networks."""
        return {GRAPH: np.frombuffer(self.graph, np.uint8)}

    def initial_weights(self, network: str, seed: int) -> Arrays:
        assert self.layer
        weights = self.layer.initial_weights(derive(seed, network))
        return {f"{network}.{key}": x for key, x in weights.items()}

    def require_fit(self, weights: Arrays) -> None:
        """Raise InputError if those weights are of an encoder with other variables or outputs."""
        stored = self.stored_in(weights)
        if not stored or (stored.shapes, stored._size) != (self.shapes, self._size):
            raise InputError(
                "agent.encoder: its layer does not have the shapes that it had when these weights "
                "were trained. Restore its code, or start anew with --fresh and no init_from."
            )

    def __call__(self, layers: Layers, network: str, inputs: Tensors) -> Tensor:
        """Return `[row, feature]`. The images among the inputs are already scaled."""
        layers.uses_user_encoder = True
        weights = {k: layers.weight(f"{network}.{k}", x, "zeros") for k, x in self.shapes.items()}
        if layers.ops is not NUMPY:
            assert self.layer
            return self.layer(layers, weights, inputs)
        if not isinstance(layers, NumPyLayers):  # which only records shapes
            return NUMPY.zeros((1, self._size))
        from rollyard.agents.nn.onnx.subgraphs import with_constants

        first = next(iter(inputs.values()))
        if not isinstance(first, np.ndarray):  # a symbol
            return first.through(with_constants(_parsed(self.graph), weights), inputs, self._size)
        if network not in layers.sessions:
            from rollyard.agents.nn.onnx.sessions import open_session

            model = with_constants(_parsed(self.graph), weights)
            layers.sessions[network] = open_session(model.SerializeToString())
        return layers.sessions[network].run(None, inputs)[0]

    @functools.cached_property
    def _size(self) -> int:
        return _shape_of(_parsed(self.graph).graph.output[0])[1]


def training_loss(
    loss: Callable[..., tuple[Tensor, Extra]], layers_of: Callable[[Any], Layers], *arguments: Any
) -> Callable[[Any], tuple[Tensor, Extra]]:
    """The loss as a function of weights. A user's encoder is in training mode, and adds terms."""

    def of_weights(weights: Any) -> tuple[Tensor, Extra]:
        layers = layers_of(weights)
        layers.is_training = True
        value, extra = loss(layers, *arguments)
        return sum(layers.losses, value), extra

    return of_weights


@functools.lru_cache(16)
def _parsed(graph: bytes) -> "ModelProto":
    require_extra("onnx", "A policy with agent.encoder", "onnx", "onnxruntime")
    import onnx

    return onnx.load_from_string(graph)


def _shape_of(port: Any) -> Shape:
    return tuple(axis.dim_value for axis in port.type.tensor_type.shape.dim)
