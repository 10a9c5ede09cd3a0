"""The seam to Keras's back end: the only module that knows TensorFlow."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf

from rollyard.core.errors import InputError
from rollyard.core.libraries import usable_cores

Tensor: TypeAlias = Any
Extra = TypeVar("Extra")

if keras.backend.backend() != "tensorflow":
    raise InputError(f"Agents need TensorFlow, but KERAS_BACKEND is {keras.backend.backend()}.")


def has_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def share_cores(ways: int) -> None:
    """Give each of `ways` simultaneous calls its part of the cores, unless the user has chosen."""
    threads = max(1, usable_cores() // ways)
    if "TF_NUM_INTRAOP_THREADS" not in os.environ:
        with contextlib.suppress(RuntimeError):  # TensorFlow is already running, and keeps its own
            tf.config.threading.set_intra_op_parallelism_threads(threads)


def compiled(function: Callable[..., Any], *, convolutional: bool) -> Callable[..., Any]:
    """A pure function of nested arrays, compiled. It takes and returns NumPy arrays."""
    # On a CPU, XLA fuses small operations well but runs convolutions far slower than a graph.
    graph = tf.function(function, jit_compile=has_gpu() or not convolutional, autograph=False)
    return lambda *arguments: tf.nest.map_structure(np.asarray, graph(*arguments))


def gradient(
    function: Callable[[Tensor], tuple[Tensor, Extra]], at: Tensor
) -> tuple[Tensor, Extra]:
    """The gradient of a function's first result, and its second result."""
    with tf.GradientTape() as tape:
        tape.watch(at)
        loss, extra = function(at)
    return tape.gradient(loss, at), extra


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """`keras.ops.take`, less its handling of negative indices, which shows in small updates."""
    return tf.gather(tensor, rows)
