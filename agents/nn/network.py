"""A network: one forward pass that serves learning, acting and ONNX export.

    features = Features(spaces)

    def q_values(layers, inputs):
        x = encode(layers, "q", inputs, features.images)
        return layers.dense("q.out", layers.mlp("q", x, [64, 64], "relu"), options)

    network = Network(q_values, features.shapes)
    weights = network.initial_weights(seed)
    network.bind(weights)(features.inputs(observation))  # acts, and is what `trace_policy` exports
    network.optimizer("q", weights, loss, ["td_error"], max_norm=10).update(batch, 1e-3)

Importing this module loads neither Keras nor ONNX.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from rollyard.agents.nn.layers import (
    NUMPY,
    Layers,
    NumPyLayers,
    Shape,
    Tensors,
    WeightLayout,
    WeightRecorder,
)
from rollyard.core.keras_import import import_quietly
from rollyard.core.libraries import one_blas_thread
from rollyard.core.protocols import Arrays, BatchPolicy
from rollyard.envs.spaces import Spaces

if TYPE_CHECKING:
    from onnx import ModelProto

    from rollyard.agents.nn.sgd import SGD, Loss

Forward: TypeAlias = Callable[[Layers, Tensors], Any]
"""A forward pass: from the layers and named inputs `[row, ...]` to one tensor or several."""
_FEW_PRODUCTS = 100_000  # BLAS takes one thread for so few, and limiting it costs microseconds
# Beyond this, Keras is faster. On a single image, oneDNN's AVX2 code is a hundred times slower.
_MOST_IMAGES_IN_NUMPY = 8


class Network:
    """A forward pass with the names and shapes of its weights. It holds no weights itself."""

    def __init__(self, forward: Forward, input_shapes: Mapping[str, Shape]) -> None:
        """`input_shapes` gives the shape of one row of each input. Images have three axes."""
        self.forward = forward
        self._recorder = WeightRecorder(NUMPY)
        zeros = {key: NUMPY.zeros((1, *shape)) for key, shape in input_shapes.items()}
        self.blank_output = forward(self._recorder, zeros)
        """Has the shapes of the output for one row."""
        self.layout = WeightLayout(self._recorder.shapes)
        shapes = (*input_shapes.values(), *self.layout.shapes.values())
        self.convolutional = any(len(shape) >= 3 for shape in shapes)

    def initial_weights(self, seed: int) -> Arrays:
        return self._recorder.initial_weights(seed)

    def bind(self, weights: Arrays) -> Callable[[Arrays], Any]:
        """Return the forward pass with these weights, as a function of NumPy arrays.

        It runs in NumPy, unless a built-in CNN is given many images at once. So a score depends on
        neither the back end nor a GPU's rounding. It also takes the symbols of `trace_policy`.
        """
        weights = {name: weights[name] for name in self.layout.shapes}
        in_numpy = functools.partial(self.forward, NumPyLayers(weights))
        few_rows = 0 if self.convolutional else _FEW_PRODUCTS // self.layout.size
        in_keras = functools.cache(lambda: self._bind_in_keras(weights))
        has_own_cnn = self.convolutional and not self._recorder.uses_user_encoder

        def run(inputs: Arrays) -> Any:
            if (rows := len(next(iter(inputs.values())))) <= few_rows:
                return in_numpy(inputs)
            if has_own_cnn and rows > _MOST_IMAGES_IN_NUMPY:
                return in_keras()(inputs)
            with one_blas_thread():
                return in_numpy(inputs)

        return run

    def optimizer(
        self,
        name: str,
        weights: Arrays,
        loss: "Loss",
        terms: Sequence[str],
        *,
        max_norm: float,
        limit: tuple[str, float] | None = None,
    ) -> "SGD":
        """Return an optimiser that starts from these weights. `SGD` describes the arguments."""
        import_quietly("keras")
        from rollyard.agents.nn.sgd import SGD

        return SGD(name, self.layout, weights, loss, terms, max_norm, self.convolutional, limit)

    def _bind_in_keras(self, weights: Arrays) -> Callable[[Arrays], Any]:
        import_quietly("keras")
        from rollyard.agents.nn.backend import to_device

        return functools.partial(self._compiled, to_device(weights))

    @functools.cached_property
    def _compiled(self) -> Callable[[Tensors, Arrays], Any]:
        from keras import ops

        from rollyard.agents.nn.backend import compiled

        return compiled(
            lambda weights, inputs: self.forward(Layers(weights, ops), inputs), convolutional=True
        )


def trace_policy(policy: BatchPolicy, spaces: Spaces, deterministic: bool) -> "ModelProto":
    """Return one call of the policy's `act` as an ONNX model.

    `act` is given symbols in place of arrays. It may use its bound networks and the part of NumPy
    that `onnx/tracing.py` lists, and may not branch on a value.
    """
    from rollyard.agents.nn.onnx.tracing import Trace

    trace = Trace(spaces, policy.initial_state(1))
    return trace.model(*policy.act(trace.observation, trace.state, trace.rng, deterministic))


def why_keras_is_inexact() -> str | None:
    """Say why Keras does not repeat its results bit for bit on this machine, or return None."""
    import_quietly("keras")
    from rollyard.agents.nn.backend import has_gpu

    return "GPU kernels are not deterministic" if has_gpu() else None
