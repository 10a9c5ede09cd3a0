"""Advantages and returns. Unless it is said otherwise, every array is `[time, env]`."""

import numpy as np

from rollyard.core.communicator import Communicator
from rollyard.core.protocols import Array


def advantages(
    reward: Array,
    value: Array,
    next_value: Array,
    first: Array,
    terminated: Array,
    gamma: float,
    gae_lambda: float,
) -> Array:
    """Generalised advantage estimation (Schulman et al., 2016).

    Only termination removes the next value: at a time limit the world would have gone on.
    Either kind of ending cuts the trace, as the following row belongs to another episode.
    """
    advantage: Array = reward + gamma * np.where(terminated, 0, next_value) - value
    carried = np.where(first, 0, gamma * gae_lambda).astype(advantage.dtype)
    for time in range(len(reward) - 1, 0, -1):
        advantage[time - 1] += carried[time] * advantage[time]
    return advantage


def standardized(advantage: Array, communicator: Communicator, mask: Array | None = None) -> Array:
    """Each row of `[set, sample]`, by the mean and deviation of all ranks' unmasked samples."""
    weight = np.ones(advantage.shape) if mask is None else mask.astype(float)
    weighted = weight * advantage
    count, total, squares = communicator.sum(
        np.sum([weight, weighted, weighted * advantage], axis=2)
    )
    mean, square = (x[:, None] / np.maximum(count[:, None], 1) for x in (total, squares))
    deviation = np.sqrt(np.maximum(square - mean**2, 0))
    return np.asarray((advantage - mean) / (deviation + 1e-8), np.float32)


def running_returns(reward: Array, first: Array, before: Array, gamma: float) -> Array:
    """Each episode's discounted rewards so far, going on from `before [env]`."""
    returns = np.empty_like(reward)
    carried = np.where(first, 0, gamma)
    for time in range(len(reward)):
        returns[time] = before = reward[time] + carried[time] * before
    return returns
