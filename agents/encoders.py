"""Networks that turn an image into a vector."""

from keras import layers

from rollyard.agents.backend import Tensor
from rollyard.agents.features import Image


def encode_image(pixels: Tensor, image: Image, name: str) -> Tensor:
    """The network of the DQN paper where the image is large enough for it, else a small one."""
    if min(image.shape[:2]) >= 36:
        convolutions, padding, width = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], "valid", 512
    else:
        convolutions, padding, width = [(16, 3, 2), (32, 3, 2)], "same", 128
    span = image.high - image.low
    x = layers.Rescaling(1 / span, -image.low / span)(pixels)
    for index, (filters, size, stride) in enumerate(convolutions):
        x = layers.Conv2D(
            filters, size, stride, padding, activation="relu", name=f"{name}_{index}"
        )(x)
    return layers.Dense(width, "relu", name=f"{name}_out")(layers.Flatten()(x))
