"""The back end on JAX, which always compiles with XLA."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import io_callback

Extra = TypeVar("Extra")
Result = TypeVar("Result")


def has_gpu() -> bool:
    return bool(jax.default_backend() != "cpu")


def jit(function: Callable[..., Any], *, xla: bool | None) -> Callable[..., Any]:
    compiled: Callable[..., Any] = jax.jit(function)
    return compiled


def fused(part: Callable[[], Result], *, if_: bool) -> Result:
    return part()


to_tensor = jax.numpy.asarray
bind = functools.partial
custom_gradient = jax.custom_gradient
elu = jax.nn.elu


def dry_run(function: Callable[[], object]) -> None:
    jax.eval_shape(function)


def gradient(function: Callable[[Any], tuple[Any, Extra]], at: Any) -> tuple[Any, Extra]:
    found: tuple[Any, Extra] = jax.grad(function, has_aux=True)(at)
    return found


def vjp(function: Callable[[Any], Any], at: Any, upstream: Any) -> tuple[Any, Any]:
    result, backward = jax.vjp(function, at)
    return result, backward(upstream)[0]


def scan(step: Callable[[Any, Any], Any], first: Any, inputs: Any) -> Any:
    return jax.lax.scan(lambda state, given: (step(state, given),) * 2, first, inputs)[1]


def take_rows(tensor: Any, rows: Any) -> Any:
    return tensor[rows]


def on_host(function: Callable[[Any], Any], tensor: Any) -> Any:
    like = jax.typeof(tensor)
    return io_callback(lambda x: function(np.asarray(x)), like, tensor, ordered=True)


def normal(shape: tuple[int, ...], seed: Any) -> Any:
    return jax.random.normal(seed, shape)


def uniform(shape: tuple[int, ...], seed: Any) -> Any:
    return jax.random.uniform(seed, shape)
