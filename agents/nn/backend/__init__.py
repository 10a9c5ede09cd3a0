"""What agents need from TensorFlow or JAX beyond `keras.ops`, under one set of names."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from rollyard.core.errors import InputError

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from rollyard.agents.nn.backend import on_tensorflow as _engine
elif keras.backend.backend() == "jax":
    from rollyard.agents.nn.backend import on_jax as _engine
else:
    raise InputError(f"KERAS_BACKEND must be tensorflow or jax, not {keras.backend.backend()}.")

has_gpu = _engine.has_gpu
jit = _engine.jit
fused = _engine.fused
bind = _engine.bind
dry_run = _engine.dry_run
gradient = _engine.gradient
vjp = _engine.vjp
custom_gradient = _engine.custom_gradient
scan = _engine.scan
normal = _engine.normal
uniform = _engine.uniform
take_rows = _engine.take_rows
on_host = _engine.on_host
elu = _engine.elu


def suits_xla(convolutional: bool) -> bool:
    """On a CPU, XLA fuses small operations well but runs convolutions far slower than a graph."""
    return has_gpu() or not convolutional


def compiled(function: Callable[..., Any], *, convolutional: bool) -> Callable[..., Any]:
    """Compile a pure function of nested tensors, so that it takes and returns NumPy arrays."""
    on_device = jit(function, xla=suits_xla(convolutional))
    return lambda *arguments: to_host(on_device(*arguments))


def to_device(arrays: Any) -> Any:
    return keras.tree.map_structure(_engine.to_tensor, arrays)


def to_host(tensors: Any) -> Any:
    return keras.tree.map_structure(np.asarray, tensors)
