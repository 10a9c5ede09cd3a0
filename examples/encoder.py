"""A features extractor for a window of past observations: `rollyard run encoder.yaml`."""

import keras


def temporal(space):
    """Convolves along the first axis of `[window, feature]`."""
    return keras.Sequential(
        [
            keras.Input(space.shape),
            keras.layers.Conv1D(32, kernel_size=2, activation="tanh"),
            keras.layers.Flatten(),
            keras.layers.LayerNormalization(),
        ]
    )
