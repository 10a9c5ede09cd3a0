"""Samples actions from a network's output in NumPy, and holds the policy that acts at random."""

import numpy as np

from rollyard.core.protocols import Array, Arrays
from rollyard.envs.actions import Choices, Continuous
from rollyard.envs.spaces import Spaces


def allowed_options(spaces: Spaces, observation: Arrays) -> Array:
    """Return `[batch or 1, part, option]`: the options that exist and that the mask permits."""
    assert isinstance(spaces.actions, Choices)
    if spaces.mask is None:
        return spaces.actions.options[None]
    return spaces.actions.allowed(observation[spaces.mask])


def head_shape(spaces: Spaces) -> tuple[int, ...]:
    """Return the shape of an action head: `(size,)` for a Box, and otherwise `(part, option)`."""
    actions = spaces.actions
    return (actions.size,) if isinstance(actions, Continuous) else actions.options.shape


def action_batch(spaces: Spaces, observation: Arrays, action: Array) -> Arrays:
    """Return a loss's `action [row, part]` and, if it is discrete, the `allowed` options."""
    if isinstance(spaces.actions, Continuous):
        return {"action": action}
    allowed = allowed_options(spaces, observation)
    shape = (len(action), *head_shape(spaces))
    return {"action": action.astype(np.int32), "allowed": np.broadcast_to(allowed, shape)}


def choose(logits: Array, allowed: Array | None, rng: np.random.Generator | None) -> Array:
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
    rng: np.random.Generator | None,
) -> Array:
    """Sample from flat logits or a Gaussian's mean. Without `rng`, return the likeliest action."""
    if isinstance(spaces.actions, Choices):
        logits = head.reshape(-1, *spaces.actions.options.shape)
        is_limited = spaces.mask or spaces.actions.is_padded
        return choose(logits, allowed_options(spaces, observation) if is_limited else None, rng)
    if rng is None or std is None:
        return head
    return head + std * rng.standard_normal(head.shape, np.float32)


class RandomPolicy:
    """Acts uniformly over the allowed options or between the bounds, and normally if unbounded."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces

    def initial_state(self, batch: int) -> Arrays:
        return {}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        actions, batch = self._spaces.actions, len(next(iter(observation.values())))
        if isinstance(actions, Continuous):
            shape = (batch, actions.size)
            uniform, normal = rng.uniform(-1, 1, shape), rng.normal(size=shape)
            return np.where(actions.bounded, uniform, normal), state
        logits = np.zeros((batch, *actions.options.shape))
        return choose(logits, allowed_options(self._spaces, observation), rng), state
