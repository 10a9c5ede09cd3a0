"""The built-in networks, written as a user's encoders."""

from typing import Any

import keras
from keras import layers


def nature_cnn(space: Any) -> keras.Layer:
    shapes = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    convolutions = [layers.Conv2D(*shape, activation="relu") for shape in shapes]
    return keras.Sequential([*convolutions, layers.Flatten(), layers.Dense(512, "relu")])


def two_layers(space: Any) -> keras.Layer:
    return keras.Sequential([layers.Dense(64, "tanh"), layers.Dense(64, "tanh")])
