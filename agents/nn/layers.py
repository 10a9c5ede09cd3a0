"""Layers as functions of named weights, written once for `keras.ops` and for NumPy.

A call into a back end costs more than a small network does, so those act in NumPy. An export
traces that same code (`graphs`).
"""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

import numpy as np

from rollyard.core.protocols import Array, Arrays
from rollyard.core.seeds import generator

Tensor: TypeAlias = Any
Start: TypeAlias = Literal["glorot", "orthogonal", "zeros"]


_FEW_CHANNELS = 8  # too few to fill a CPU's vector registers


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


NUMPY = SimpleNamespace(
    cast=lambda x, dtype: x.astype(dtype, copy=False),
    concatenate=np.concatenate,
    split=np.split,
    reshape=np.reshape,
    square=np.square,
    sqrt=np.sqrt,
    rsqrt=lambda x: 1 / np.sqrt(x),
    sum=np.sum,
    minimum=np.minimum,
    tanh=np.tanh,
    sigmoid=_sigmoid,
    softplus=lambda x: np.logaddexp(x, 0),
    elu=lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    relu=lambda x: np.maximum(x, 0),
    swish=lambda x: x * _sigmoid(x),
    leaky_relu=lambda x: np.maximum(x, 0.2 * x),
)
"""As much of `keras.ops` as acting on vectors, and Adam, need."""


class Layers:
    """Inputs are `[row, feature]`, or `[row, height, width, channel]`, of the type `dtype`."""

    def __init__(self, weights: Mapping[str, Tensor], ops: Any, dtype: str = "float32") -> None:
        self.weights = weights
        self.ops = ops
        self.dtype = dtype

    def weight(self, name: str, shape: tuple[int, ...], start: Start) -> Tensor:
        return self.weights[name]

    def replacing(self, weights: Mapping[str, Tensor]) -> "Layers":
        return Layers({**self.weights, **weights}, self.ops, self.dtype)

    def narrow(self, x: Tensor) -> Tensor:
        return x if self.dtype == "float32" else self.ops.cast(x, self.dtype)

    def widen(self, x: Tensor) -> Tensor:
        """Losses and distributions are in float32, whatever the layers compute in."""
        return x if self.dtype == "float32" else self.ops.cast(x, "float32")

    def activate(self, x: Tensor, activation: str) -> Tensor:
        return getattr(self.ops, activation)(x)

    def dense(self, name: str, x: Tensor, units: int, start: Start = "glorot") -> Tensor:
        kernel = self.weight(f"{name}.kernel", (x.shape[-1], units), start)
        return x @ kernel + self.weight(f"{name}.bias", (units,), "zeros")

    def hidden(self, name: str, x: Tensor, layers: int, units: int, activation: str) -> Tensor:
        for index in range(layers):
            x = self.activate(self.dense(f"{name}.{index}", x, units), activation)
        return x

    def gru(self, name: str, x: Tensor, state: Tensor) -> Tensor:
        """With the reset gate applied after the product, as in Keras and cuDNN."""
        ops, units = self.ops, state.shape[-1]
        given = ops.split(self.dense(f"{name}.input", x, 3 * units), 3, axis=-1)
        held = ops.split(self.dense(f"{name}.state", state, 3 * units, "orthogonal"), 3, axis=-1)
        keep, reset = ops.sigmoid(given[0] + held[0]), ops.sigmoid(given[1] + held[1])
        candidate = ops.tanh(given[2] + reset * held[2])
        return candidate + keep * (state - candidate)

    def shrink(self, name: str, x: Tensor, channels: int, size: int, padding: str) -> Tensor:
        """A convolution with a stride of two."""
        kernel = self.weight(f"{name}.kernel", (size, size, x.shape[-1], channels), "glorot")
        bias = self.weight(f"{name}.bias", (channels,), "zeros")
        return self.ops.conv(x, kernel, 2, padding, "channels_last") + bias

    def grow(self, name: str, x: Tensor, channels: int, size: int, padding: str) -> Tensor:
        """A transposed convolution with a stride of two."""
        ops, (_, height, width, before) = self.ops, x.shape
        kernel = self.weight(f"{name}.kernel", (size, size, channels, before), "glorot")
        bias = self.weight(f"{name}.bias", (channels,), "zeros")
        if (height, width, padding) == (1, 1, "valid"):  # the same sum, as a far faster product
            product = ops.reshape(x, (-1, before)) @ ops.transpose(
                ops.reshape(kernel, (-1, before))
            )
            return ops.reshape(product, (-1, size, size, channels)) + bias
        if channels < _FEW_CHANNELS:
            grown = _subpixel(ops, x, kernel, bias)
            if padding == "valid":
                return grown
            edge = (size - 2) // 2
            return grown[:, edge : edge + 2 * height, edge : edge + 2 * width]
        return ops.conv_transpose(x, kernel, 2, padding, data_format="channels_last") + bias


class NewLayers(Layers):
    """Learns which weights there are by being used, and draws them the same on any back end."""

    def __init__(self, ops: Any) -> None:
        super().__init__({}, ops)
        self._used: dict[str, tuple[tuple[int, ...], Start]] = {}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, (shape, _) in self._used.items()}

    def weight(self, name: str, shape: tuple[int, ...], start: Start) -> Tensor:
        self._used[name] = (tuple(map(int, shape)), start)
        return self.ops.zeros(shape)

    def drawn_from(self, seed: int) -> Arrays:
        return {
            name: np.ascontiguousarray(_drawn(generator(seed, "weights", name), *how), np.float32)
            for name, how in self._used.items()
        }


def _subpixel(ops: Any, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """A transposed convolution, as a plain one that has channels for each of 2 x 2 pixels."""
    size, _, channels, before = kernel.shape
    taps, is_odd = (size + 1) // 2, size % 2
    kernel = ops.pad(kernel, [(0, is_odd), (0, is_odd), (0, 0), (0, 0)])
    kernel = ops.flip(ops.reshape(kernel, (taps, 2, taps, 2, channels, before)), (0, 2))
    kernel = ops.reshape(ops.transpose(kernel, (0, 2, 5, 1, 3, 4)), (taps, taps, before, -1))
    x = ops.pad(x, [(0, 0), (taps - 1, taps - 1), (taps - 1, taps - 1), (0, 0)])
    blocks = ops.conv(x, kernel, 1, "valid", "channels_last") + ops.tile(bias, [4])
    _, height, width, _ = blocks.shape
    lines = ops.transpose(ops.reshape(blocks, (-1, width, 2, 2 * channels)), (0, 2, 1, 3))
    grown = ops.reshape(lines, (-1, 2 * height, 2 * width, channels))
    return grown[:, :-1, :-1] if is_odd else grown


def _drawn(rng: np.random.Generator, shape: tuple[int, ...], start: Start) -> Array:
    if start == "zeros":
        return np.zeros(shape)
    if start == "orthogonal":
        q, r = np.linalg.qr(rng.normal(size=shape[::-1]))
        orthogonal: Array = (q * np.sign(np.diag(r))).T
        return orthogonal
    limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
    return rng.uniform(-limit, limit, shape)
