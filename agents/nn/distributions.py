"""Action distributions as losses see them. `sampling` draws from the same ones."""

import math

from keras import ops

from rollyard.agents.nn.backend import Tensor

_FORBIDDEN = -1e9  # finite, so that a forbidden option adds 0 to the entropy and not NaN
_LOG_TAU = math.log(math.tau)


def categorical(logits: Tensor, allowed: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probability and entropy `[...]`, from `[..., part, option]`; `action` is one-hot."""
    logits = ops.where(allowed, logits, _FORBIDDEN)
    logits -= ops.stop_gradient(ops.max(logits, axis=-1, keepdims=True))
    log_p = logits - ops.log(ops.sum(ops.exp(logits), axis=-1, keepdims=True))
    return ops.sum(action * log_p, axis=(-2, -1)), -ops.sum(ops.exp(log_p) * log_p, axis=(-2, -1))


def gaussian(mean: Tensor, log_std: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probability and entropy `[...]` of independent normals `[..., size]`."""
    z = (action - mean) * ops.exp(-log_std)
    log_p = -0.5 * (ops.square(z) + _LOG_TAU) - log_std
    return ops.sum(log_p, axis=-1), ops.sum(log_std + 0.5 * (1 + _LOG_TAU), axis=-1)
