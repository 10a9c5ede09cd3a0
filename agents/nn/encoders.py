"""Networks that turn an image into a vector."""

import numpy as np
from keras import layers

from rollyard.agents.nn.backend import Tensor
from rollyard.core.protocols import Arrays
from rollyard.envs.observations import Image


def encode_image(pixels: Tensor, image: Image, name: str) -> Tensor:
    convolutions, padding, width = _plan(image)
    span = image.high - image.low
    x = layers.Rescaling(1 / span, -image.low / span)(pixels)
    for index, (filters, size, stride) in enumerate(convolutions):
        x = layers.Conv2D(
            filters, size, stride, padding, activation="relu", name=f"{name}_{index}"
        )(x)
    return layers.Dense(width, "relu", name=f"{name}_out")(layers.Flatten()(x))


def trace_image(pixels: Tensor, image: Image, name: str, weights: Arrays) -> Tensor:
    """`encode_image` with its trained weights, on a symbol of an ONNX graph."""
    convolutions, padding, _ = _plan(image)
    x = (pixels.astype(np.float32) - image.low) / (image.high - image.low)
    for index, (_, _, stride) in enumerate(convolutions):
        x = x.conv(weights[f"{name}_{index}.kernel"], stride, padding)
        x = np.maximum(x + weights[f"{name}_{index}.bias"], 0)
    x = x.reshape(len(x), -1) @ weights[f"{name}_out.kernel"]
    return np.maximum(x + weights[f"{name}_out.bias"], 0)


def _plan(image: Image) -> tuple[list[tuple[int, int, int]], str, int]:
    """Each convolution's filters, size and stride; their padding; and the vector's width.

    The network of the DQN paper where the image is large enough for it, else a small one.
    """
    if min(image.shape[:2]) >= 36:
        return [(32, 8, 4), (64, 4, 2), (64, 3, 1)], "valid", 512
    return [(16, 3, 2), (32, 3, 2)], "same", 128
