"""Features extractors, as users write them for `agent.encoder`."""

import keras
import numpy as np
from keras import layers, ops


class Mixed(keras.Layer):
    """Reads any space, and has every kind of variable: trained, frozen, statistics and seeds."""

    def __init__(self, space):
        super().__init__()
        self.space, self.flatten = space, layers.Flatten()
        self.body = keras.Sequential(
            [
                layers.Dense(6, trainable=False),
                layers.Dense(5),
                layers.BatchNormalization(momentum=0.5),
                layers.Dropout(0.3),
            ]
        )
        self.gain = self.add_weight(shape=(), initializer="ones")

    def call(self, observations):
        leaves = [self.flatten(leaf) for leaf in keras.tree.flatten(observations)]
        return ops.tanh(self.gain * self.body(ops.concatenate(leaves, axis=-1)))


def recurrent(space):
    return keras.Sequential([layers.Reshape((-1, 1)), layers.GRU(3)])


def decaying(space):
    return layers.Dense(64, kernel_regularizer=keras.regularizers.L1(1e3))


def spectral(space):
    spectrum = layers.Lambda(lambda x: ops.fft((x, x))[0], name="spectrum")
    return keras.Sequential([layers.Dense(4), spectrum, layers.Dense(4)])


class Noisy(keras.Layer):
    def call(self, x, training=False):
        return x + keras.random.normal(ops.shape(x)) if training else x


def noisy(space):
    return keras.Sequential([layers.Dense(4), Noisy(name="noise")])


def unseeded(space):
    matrix = np.random.default_rng().normal(size=(*space.shape, 3)).astype(np.float32)
    return layers.Lambda(lambda x: x @ matrix)


def unseeded_weights(space):
    draw = np.random.default_rng().random
    return layers.Dense(4, kernel_initializer=lambda shape, dtype: draw(shape, np.float32))


def centred(space):
    return layers.Lambda(lambda x: x - ops.mean(x, axis=0))


def unflattened(space):
    return layers.Reshape((-1, 1))


def constrained(space):
    return layers.Dense(4, kernel_constraint="non_neg")


def rescaled(space):
    return keras.Sequential([layers.Rescaling(1 / 255, name="bytes"), layers.Flatten()])


def forgetful(space):
    layers.Dense(4)


def mistaken(space):
    return layers.Dense(space.width)


def fourier(space):
    matrix = ops.convert_to_tensor(np.random.normal(size=(*space.shape, 256)), "float32")
    scaling = layers.Normalization(mean=1, variance=4, axis=None)
    return keras.Sequential([scaling, layers.Lambda(lambda x: ops.sin(x @ matrix))])


def attention(space):
    given = keras.Input(space.shape)
    x = layers.Conv2D(8, 4, 4, activation="gelu")(given)
    x = layers.Reshape((-1, 8))(layers.MaxPooling2D()(x))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x))
    return keras.Model(given, layers.GlobalAveragePooling1D()(x))
