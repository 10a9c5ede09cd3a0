"""Sums along time. Every array is `[time, env]`."""

import numpy as np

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


def running_returns(reward: Array, first: Array, before: Array, gamma: float) -> Array:
    """Each episode's discounted rewards so far, going on from `before [env]`."""
    returns = np.empty_like(reward)
    carried = np.where(first, 0, gamma)
    for time in range(len(reward)):
        returns[time] = before = reward[time] + carried[time] * before
    return returns
