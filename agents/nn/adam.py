"""Adam on one flat vector, as a pure function.

Keras's optimisers cannot be called without state on TensorFlow, and they update tensor by
tensor, which for small networks takes longer than the gradient does.
"""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from rollyard.agents.nn.backend import Tensor

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-5


class Moments(NamedTuple):
    steps: Tensor
    first: Tensor
    second: Tensor


def initial_moments(size: int) -> Moments:
    return Moments(np.zeros((), np.int32), np.zeros(size, np.float32), np.zeros(size, np.float32))


def adam(
    parameters: Tensor,
    gradient: Tensor,
    old: Moments,
    rate: Tensor,
    epsilon: float = _EPSILON,
    ops: Any = ops,
) -> tuple[Tensor, Moments]:
    new = Moments(
        steps=old.steps + 1,
        first=_BETA1 * old.first + (1 - _BETA1) * gradient,
        second=_BETA2 * old.second + (1 - _BETA2) * ops.square(gradient),
    )
    steps = ops.cast(new.steps, "float32")
    # Written to multiply the long vectors by scalars, which is cheaper than dividing them.
    step_size = rate / (1 - _BETA1**steps)
    spread = ops.sqrt(new.second) * ops.rsqrt(1 - _BETA2**steps)
    return parameters - step_size * new.first / (spread + epsilon), new


def clip_by_norm(gradient: Tensor, limit: float, ops: Any = ops) -> tuple[Tensor, Tensor]:
    """The gradient, no longer than `limit`, and the norm that it had."""
    norm = ops.sqrt(ops.sum(ops.square(gradient)))
    return gradient * ops.minimum(1.0, limit / (norm + 1e-6)), norm
