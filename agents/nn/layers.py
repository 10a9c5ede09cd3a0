"""Layers as functions of named weights, and the layout of those weights in a flat vector.

A forward pass that is written over `Layers` runs on Keras's tensors for learning, on NumPy's
arrays for acting, and on the symbols of `onnx/` for export.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rollyard.core.protocols import Array, Arrays
from rollyard.core.seeds import generator

Tensor: TypeAlias = Any
"""A Keras tensor, a NumPy array or an ONNX symbol."""
Tensors: TypeAlias = dict[str, Tensor]
Shape: TypeAlias = tuple[int, ...]
Initializer: TypeAlias = Literal["glorot", "orthogonal", "zeros", "ones"]

UNTRAINED = ".untrained."
"""Marks the name of a weight that its layer sets itself. Its gradient is the amount to subtract."""


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _conv(x: Tensor, kernel: Array, stride: int, padding: str, _channels_last: str) -> Tensor:
    """Convolve as `keras.ops.conv` does, in one product of the images' patches and the kernel."""
    if not isinstance(x, np.ndarray):
        return x.conv(kernel, stride, padding)
    shape, size = conv_output_shape(x.shape, kernel.shape, stride, padding), len(kernel)
    if padding == "same":
        sides = zip(x.shape[1:3], shape[1:3], strict=True)
        missing = [max(0, (new - 1) * stride + size - old) for old, new in sides]
        x = np.pad(x, [(0, 0), *((n // 2, n - n // 2) for n in missing), (0, 0)])
    windows = sliding_window_view(x, kernel.shape[:3], (1, 2, 3))[:, ::stride, ::stride]
    patches = windows.reshape(math.prod(shape[:3]), -1)
    return patches.dot(kernel.reshape(-1, shape[3])).reshape(shape)


NUMPY = SimpleNamespace(
    zeros=lambda shape: np.zeros(shape, np.float32),
    cast=lambda x, dtype: x.astype(dtype, copy=False),
    concatenate=np.concatenate,
    split=np.split,
    reshape=np.reshape,
    square=np.square,
    sqrt=np.sqrt,
    rsqrt=lambda x: 1 / np.sqrt(x),
    sum=np.sum,
    minimum=np.minimum,
    clip=lambda x, low, high: np.minimum(np.maximum(x, low), high),
    tanh=np.tanh,
    sigmoid=_sigmoid,
    softplus=lambda x: np.logaddexp(x, 0),
    elu=lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    relu=lambda x: np.maximum(x, 0),
    swish=lambda x: x * _sigmoid(x),
    leaky_relu=lambda x: np.maximum(x, 0.2 * x),
    conv=_conv,
)
"""The part of `keras.ops` that forward passes and Adam use, in NumPy."""


class Layers:
    """Applies layers, each of which finds its weights by its name: `NAME.kernel` and `NAME.bias`.

    Inputs are `[row, feature]` or `[row, height, width, channel]`, of the type `dtype`. `ops` is
    `keras.ops`, `FAST_OPS` or `NUMPY`. An activation names one of its functions, such as `"relu"`.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], ops: Any, dtype: str = "float32", fused: bool = False
    ) -> None:
        """`fused` adds biases with TensorFlow's `BiasAdd`, whose gradient rounds differently."""
        self.weights = weights
        self.ops = ops
        self.dtype = dtype
        self._fused = fused
        self.uses_user_encoder = False
        self.is_training = False
        """Whether this is a gradient step, in which a user's encoder applies dropout, say."""
        self.losses: list[Tensor] = []
        """The terms that such an encoder then adds to the loss."""

    def weight(self, name: str, shape: Shape, initializer: Initializer) -> Tensor:
        """Return one weight. Its shape and initializer are used when the weights are first made."""
        return self.weights[name]

    def replacing(self, weights: Mapping[str, Tensor]) -> "Layers":
        return Layers({**self.weights, **weights}, self.ops, self.dtype, self._fused)

    def to_dtype(self, x: Tensor) -> Tensor:
        """Cast float32 to the type that the layers compute in."""
        return x if self.dtype == "float32" else self.ops.cast(x, self.dtype)

    def to_float32(self, x: Tensor) -> Tensor:
        """Cast a layer's output to float32, in which losses and distributions are computed."""
        return x if self.dtype == "float32" else self.ops.cast(x, "float32")

    def activate(self, x: Tensor, activation: str | None) -> Tensor:
        return getattr(self.ops, activation)(x) if activation else x

    def dense(
        self,
        name: str,
        x: Tensor,
        units: int,
        activation: str | None = None,
        initializer: Initializer = "glorot",
    ) -> Tensor:
        kernel = self.weight(f"{name}.kernel", (x.shape[-1], units), initializer)
        return self.activate(self._add_bias(name, x @ kernel), activation)

    def mlp(self, name: str, x: Tensor, widths: Sequence[int], activation: str) -> Tensor:
        """Dense layers named `NAME.0`, `NAME.1` and so on, each with the activation."""
        for index, units in enumerate(widths):
            x = self.dense(f"{name}.{index}", x, units, activation)
        return x

    def gru(self, name: str, x: Tensor, state: Tensor) -> Tensor:
        """One step of a GRU. Its reset gate applies after the product, as in Keras and cuDNN."""
        return self.gru_gates(name, self.dense(f"{name}.input", x, 3 * state.shape[-1]), state)

    def gru_gates(self, name: str, given: Tensor, state: Tensor) -> Tensor:
        """The rest of that step, after the layer `NAME.input`, which needs no state."""
        ops, units = self.ops, state.shape[-1]
        given = ops.split(given, 3, axis=-1)
        held = self.dense(f"{name}.state", state, 3 * units, initializer="orthogonal")
        held = ops.split(held, 3, axis=-1)
        update, reset = ops.sigmoid(given[0] + held[0]), ops.sigmoid(given[1] + held[1])
        candidate = ops.tanh(given[2] + reset * held[2])
        return candidate + update * (state - candidate)

    def conv(
        self, name: str, x: Tensor, channels: int, size: int, stride: int, padding: str
    ) -> Tensor:
        """A convolution with a square kernel. `padding` is `"valid"` or `"same"`."""
        kernel = self.weight(f"{name}.kernel", (size, size, x.shape[-1], channels), "glorot")
        return self._add_bias(name, self._convolve(x, kernel, stride, padding))

    def conv_transpose(
        self, name: str, x: Tensor, channels: int, size: int, padding: str
    ) -> Tensor:
        """A transposed convolution with a stride of two. It runs on `FAST_OPS` only."""
        kernel = self.weight(f"{name}.kernel", (size, size, channels, x.shape[-1]), "glorot")
        bias = self.weight(f"{name}.bias", (channels,), "zeros")
        return self.ops.upsample(x, kernel, bias, padding)

    def _convolve(self, x: Tensor, kernel: Tensor, stride: int, padding: str) -> Tensor:
        return self.ops.conv(x, kernel, stride, padding, "channels_last")

    def _add_bias(self, name: str, x: Tensor) -> Tensor:
        bias = self.weight(f"{name}.bias", (x.shape[-1],), "zeros")
        return self.ops.add(x, bias) if self._fused else x + bias


class NumPyLayers(Layers):
    """Layers for acting and for export, whose `dense` has as little overhead as Python allows."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__(weights, NUMPY)
        names = [name.removesuffix(".bias") for name in weights if name.endswith(".bias")]
        self.sessions: dict[str, Any] = {}
        """For each network with a user's encoder, that encoder in onnxruntime."""
        self._dense = {name: (weights[f"{name}.kernel"], weights[f"{name}.bias"]) for name in names}

    def dense(
        self,
        name: str,
        x: Tensor,
        units: int,
        activation: str | None = None,
        initializer: Initializer = "glorot",
    ) -> Tensor:
        kernel, bias = self._dense[name]
        x = x.dot(kernel)
        x += bias
        return getattr(NUMPY, activation)(x) if activation else x


class WeightRecorder(Layers):
    """Layers that record which weights a forward pass uses, and can then initialise them."""

    def __init__(self, ops: Any) -> None:
        super().__init__({}, ops)
        self.shapes: dict[str, Shape] = {}
        self._initializers: dict[str, Initializer] = {}

    def weight(self, name: str, shape: Shape, initializer: Initializer) -> Tensor:
        self.shapes[name], self._initializers[name] = tuple(map(int, shape)), initializer
        return self.ops.zeros(shape)

    def initial_weights(self, seed: int) -> Arrays:
        """Each weight depends on the seed and its name alone, and not on the back end."""
        return {
            name: _initial(generator(seed, "weights", name), shape, self._initializers[name])
            for name, shape in self.shapes.items()
        }

    def _convolve(self, x: Tensor, kernel: Tensor, stride: int, padding: str) -> Tensor:
        return self.ops.zeros(conv_output_shape(x.shape, kernel.shape, stride, padding))


class WeightLayout:
    """The places of named weights in one flat vector, which optimisers update in a single pass.

    Leading axes are kept, so the stacked weights of an ensemble become `[member, parameter]`.
    """

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes = dict(shapes)
        *self._cuts, self.size = itertools.accumulate(map(math.prod, shapes.values()))

    @functools.cached_property
    def untrained(self) -> Array | None:
        """`[parameter]`: which belong to `UNTRAINED` weights, or None if there are none."""
        marks = [UNTRAINED in name for name in self.shapes]
        return np.repeat(marks, list(map(math.prod, self.shapes.values()))) if any(marks) else None

    def flatten(self, weights: Arrays, prefix: str = "") -> Array:
        arrays = [(weights[prefix + name], len(shape)) for name, shape in self.shapes.items()]
        return np.concatenate([x.reshape(*x.shape[:-axes], -1) for x, axes in arrays], axis=-1)

    def unflatten(self, vector: Tensor, prefix: str = "", ops: Any = NUMPY) -> Tensors:
        pieces = ops.split(vector, self._cuts, axis=-1) if self._cuts else [vector]
        lead = tuple(vector.shape[:-1])
        return {
            prefix + name: ops.reshape(piece, lead + shape) if len(shape) > 1 else piece
            for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }


def conv_output_shape(images: Shape, kernel: Shape, stride: int, padding: str) -> Shape:
    """Return `(row, height, width, channel)` of a convolution's result."""
    height, width = (
        math.ceil((side if padding == "same" else side - size + 1) / stride)
        for side, size in zip(images[1:3], kernel[:2], strict=True)
    )
    return images[0], height, width, kernel[-1]


def _initial(rng: np.random.Generator, shape: Shape, initializer: Initializer) -> Array:
    if initializer in ("zeros", "ones"):
        return np.full(shape, initializer == "ones", np.float32)
    if initializer == "orthogonal":
        q, r = np.linalg.qr(rng.normal(size=shape[::-1]))
        return np.ascontiguousarray((q * np.sign(np.diag(r))).T, np.float32)
    limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
    return rng.uniform(-limit, limit, shape).astype(np.float32)
