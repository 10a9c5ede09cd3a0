"""Samples actions from a network's output in NumPy, and holds the policy that acts at random."""

import numpy as np
from numpy.random import Generator

from rollyard.core.protocols import Array, Arrays
from rollyard.envs.actions import Choices, Continuous, Mixed
from rollyard.envs.spaces import Spaces


def allowed_options(spaces: Spaces, observation: Arrays) -> Array:
    """Return `[batch or 1, part, option]`: the options that exist and that the masks permit."""
    assert spaces.choices
    return spaces.mask.allowed(observation) if spaces.mask else spaces.choices.options[None]


def head_shape(spaces: Spaces) -> tuple[int, ...]:
    """Return the shape of an action head: `(size,)` for a Box, and otherwise `(part, option)`."""
    actions = spaces.actions
    if isinstance(actions, Mixed):
        raise TypeError("Mixed actions need two heads: for spaces.choices and spaces.continuous.")
    return (actions.size,) if isinstance(actions, Continuous) else actions.options.shape


def action_batch(spaces: Spaces, observation: Arrays, action: Array) -> Arrays:
    """Return a loss's `indices [row, part]` with their `allowed` options, and its `numbers`."""
    actions = spaces.actions
    indices, numbers = actions.split(action) if isinstance(actions, Mixed) else (action, action)
    batch = {"numbers": numbers} if spaces.continuous else {}
    if spaces.choices:
        shape = (len(action), *spaces.choices.options.shape)
        allowed = np.broadcast_to(allowed_options(spaces, observation), shape)
        batch |= {"indices": indices.astype(np.int32), "allowed": allowed}
    return batch


def split_head(head: Array, logits: int) -> tuple[Array, Array]:
    """Return a mixed head's first columns, which are flat logits, and its other columns."""
    first, rest = np.split(np.arange(head.shape[1]), [logits])
    return head.take(first, axis=1), head.take(rest, axis=1)


def choose(logits: Array, allowed: Array | None, rng: Generator | None) -> Array:
    """Return `[batch, part]`: a sample of the softmax or, without `rng`, its likeliest option."""
    scores = logits if rng is None else logits + rng.gumbel(size=logits.shape)
    if allowed is not None:
        scores = np.where(allowed, scores, -np.inf)
    chosen: Array = scores.argmax(axis=-1)
    return chosen


def sample_action(
    spaces: Spaces,
    observation: Arrays,
    head: Array,
    std: Array | None,
    rng: Generator | None,
) -> Array:
    """Sample from a head: flat logits, then a Gaussian's means. No `rng` gives the likeliest."""
    actions = spaces.actions
    if isinstance(actions, Choices):
        allowed = allowed_options(spaces, observation) if spaces.mask or actions.is_padded else None
        return choose(head.reshape(-1, *actions.options.shape), allowed, rng)
    if isinstance(actions, Continuous):
        return _sample_numbers(head, std, rng)
    options = actions.choices.options
    logits, mean = split_head(head, options.size)
    indices = choose(logits.reshape(-1, *options.shape), allowed_options(spaces, observation), rng)
    return actions.join(indices, _sample_numbers(mean, std, rng))


def _sample_numbers(mean: Array, std: Array | None, rng: Generator | None) -> Array:
    if rng is None or std is None:
        return mean
    return mean + std * rng.standard_normal(mean.shape, np.float32)


class RandomPolicy:
    """Acts uniformly over the allowed options or between the bounds, and normally if unbounded."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces

    def initial_state(self, batch: int) -> Arrays:
        return {}

    def act(
        self, observation: Arrays, state: Arrays, rng: Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        spaces, batch, columns = self._spaces, len(next(iter(observation.values()))), []
        if spaces.choices:
            logits = np.zeros((batch, *spaces.choices.options.shape))
            columns.append(choose(logits, allowed_options(spaces, observation), rng))
        if spaces.continuous:
            shape = (batch, spaces.continuous.size)
            uniform, normal = rng.uniform(-1, 1, shape), rng.normal(size=shape)
            columns.append(np.where(spaces.continuous.bounded, uniform, normal))
        return np.concatenate(columns, axis=1), state
