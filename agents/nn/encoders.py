"""The features extractor, which turns an observation's images and vector into one vector."""

import math
from collections.abc import Sequence

from rollyard.agents.nn.features import VECTOR
from rollyard.agents.nn.layers import Layers, Tensor, Tensors
from rollyard.agents.nn.user_encoder import UserEncoder
from rollyard.envs.observations import Image

# Each convolution's channels, size and stride; their padding; and the width of the last layer.
_NATURE_CNN = ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], "valid", 512)
_SMALL_CNN = ([(16, 3, 2), (32, 3, 2)], "same", 128)
_LEAST_NATURE_SIDE = 36


def encode(
    layers: Layers,
    name: str,
    inputs: Tensors,
    images: Sequence[Image],
    user_encoder: UserEncoder | None = None,
) -> Tensor:
    """Return `[row, feature]`: a CNN's output for each of `Features.images`, then the vector.

    A user's encoder takes the place of all that.
    """
    if user_encoder:
        given = {VECTOR: inputs[VECTOR]} if VECTOR in inputs else {}
        for index, image in enumerate(images):
            given[f"image_{index}"] = _scaled(layers, inputs[f"image_{index}"], image)
        return user_encoder(layers, name, given)
    if not images:
        return inputs[VECTOR]
    parts = [
        _cnn(layers, f"{name}_image_{index}", inputs[f"image_{index}"], image)
        for index, image in enumerate(images)
    ]
    parts += [inputs[VECTOR]] if VECTOR in inputs else []
    return layers.ops.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]


def _cnn(layers: Layers, name: str, pixels: Tensor, image: Image) -> Tensor:
    """Apply the CNN of Mnih et al. (2015) if the image is large enough, and else a small one."""
    is_large = min(image.shape[:2]) >= _LEAST_NATURE_SIDE
    convolutions, padding, width = _NATURE_CNN if is_large else _SMALL_CNN
    ops, x = layers.ops, _scaled(layers, pixels, image)
    for index, (channels, size, stride) in enumerate(convolutions):
        x = ops.relu(layers.conv(f"{name}_{index}", x, channels, size, stride, padding))
    return layers.dense(f"{name}_out", ops.reshape(x, (-1, math.prod(x.shape[1:]))), width, "relu")


def _scaled(layers: Layers, pixels: Tensor, image: Image) -> Tensor:
    span = image.high - image.low
    x = layers.ops.cast(pixels, "float32") * (1 / span)
    return x + -image.low / span if image.low else x
