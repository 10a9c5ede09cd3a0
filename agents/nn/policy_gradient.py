"""The parts of a policy gradient: advantages, log-probabilities and the clipped objective."""

import math

import numpy as np
from keras import ops

from rollyard.agents.nn.layers import Shape, Tensor, Tensors
from rollyard.core.communicator import Communicator
from rollyard.core.protocols import Array

_FORBIDDEN = -1e9  # finite, so that a forbidden option adds 0 to the entropy and not NaN
_LOG_TAU = math.log(math.tau)


def advantages(
    reward: Array,
    value: Array,
    next_value: Array,
    first: Array,
    terminated: Array,
    gamma: float,
    gae_lambda: float,
) -> Array:
    """Generalised advantage estimation (Schulman et al., 2016). Every array is `[time, env]`.

    Only termination removes the next value: at a time limit the episode would have gone on.
    Either kind of ending cuts the trace, as the following row belongs to another episode or life.
    """
    advantage: Array = reward + gamma * np.where(terminated, 0, next_value) - value
    carried = np.where(first, 0, gamma * gae_lambda).astype(advantage.dtype)
    carried[1:] *= np.logical_not(terminated[:-1])
    for time in range(len(reward) - 1, 0, -1):
        advantage[time - 1] += carried[time] * advantage[time]
    return advantage


def standardized(advantage: Array, communicator: Communicator, mask: Array | None = None) -> Array:
    """Standardise each row of `[minibatch, sample]`, over the unmasked samples of all ranks."""
    weight = np.ones(advantage.shape) if mask is None else mask.astype(float)
    weighted = weight * advantage
    own = np.sum([weight, weighted, weighted * advantage], axis=2)
    count, total, squares = communicator.sum(own)
    mean, square = (x[:, None] / np.maximum(count[:, None], 1) for x in (total, squares))
    deviation = np.sqrt(np.maximum(square - mean**2, 0))
    return np.asarray((advantage - mean) / (deviation + 1e-8), np.float32)


def clipped_objective(ratio: Tensor, advantage: Tensor, clip: Tensor) -> Tensor:
    """The surrogate objective of PPO (Schulman et al., 2017, equation 7)."""
    return ops.minimum(ratio * advantage, ops.clip(ratio, 1 - clip, 1 + clip) * advantage)


def gaussian(mean: Tensor, log_std: Tensor, batch: Tensors) -> tuple[Tensor, Tensor]:
    """Return the log-probability of `batch["numbers"]` and the entropy, for means `[..., size]`."""
    z = (batch["numbers"] - mean) * ops.exp(-log_std)
    log_p = -0.5 * (ops.square(z) + _LOG_TAU) - log_std
    return ops.sum(log_p, axis=-1), ops.sum(log_std + 0.5 * (1 + _LOG_TAU), axis=-1)


def categorical(logits: Tensor, shape: Shape, batch: Tensors) -> tuple[Tensor, Tensor]:
    """Return the same of `batch["indices"]`, for flat logits and the `allowed` options."""
    logits = ops.reshape(logits, (*logits.shape[:-1], *shape))
    action = ops.one_hot(batch["indices"], shape[1])
    logits = ops.where(batch.get("allowed", True), logits, _FORBIDDEN)
    logits -= ops.stop_gradient(ops.max(logits, axis=-1, keepdims=True))
    log_p = logits - ops.log(ops.sum(ops.exp(logits), axis=-1, keepdims=True))
    return ops.sum(action * log_p, axis=(-2, -1)), -ops.sum(ops.exp(log_p) * log_p, axis=(-2, -1))
