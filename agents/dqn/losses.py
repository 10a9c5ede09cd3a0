"""DQN's losses. Values of options are `[row, part, option]`."""

import math

from keras import ops

from rollyard.agents.dqn.networks import QNetwork
from rollyard.agents.nn.layers import Layers, Tensor, Tensors
from rollyard.agents.nn.policy_gradient import categorical
from rollyard.agents.nn.sgd import Batch

_TEMPERATURE = 0.1  # so that a clone's values differ by about as little as learned ones do


def td_target(batch: Batch, choosing: Tensor, valuing: Tensor) -> Tensor:
    """Return reward + discount * Q'(s', a'), where a' is the allowed action that Q ranks first.

    `choosing` is Q(s') and `valuing` is Q'(s'). In double DQN (van Hasselt et al., 2016) they come
    from the trained network and the target network.
    """
    best = ops.argmax(ops.where(batch["next_allowed"], choosing, -math.inf), axis=-1)
    return batch["reward"] + batch["discount"] * _value_of(best, valuing)


def td_loss(
    model: QNetwork, layers: Layers, batch: Batch, target: Tensor
) -> tuple[Tensor, Tensors]:
    """The Huber loss of the value of the batch's actions, and any cloning loss of a clone's."""
    q_values = model.q_values(layers, batch["inputs"])
    error = ops.abs(_value_of(batch["indices"], q_values) - target)
    loss = ops.mean(ops.where(error < 1, 0.5 * ops.square(error), error - 0.5))
    terms = {"loss": loss, "target_value": ops.mean(target)}
    if clone := batch.get("clone"):
        loss += ops.mean(clone["weight"] * _cross_entropy(q_values, clone))
    return loss, terms


def cloning_loss(model: QNetwork, layers: Layers, batch: Batch) -> tuple[Tensor, Tensors]:
    """Behaviour cloning: the cross-entropy of the batch's actions, with values as logits."""
    loss = ops.mean(_cross_entropy(model.advantages(layers, batch["inputs"]), batch))
    return loss, {"cloning_loss": loss}


def _cross_entropy(values: Tensor, actions: Batch) -> Tensor:
    shape = tuple(values.shape[1:])
    logits = ops.reshape(values, (-1, math.prod(shape))) / _TEMPERATURE
    return -categorical(logits, shape, actions)[0]


def _value_of(action: Tensor, q_values: Tensor) -> Tensor:
    return ops.sum(ops.one_hot(action, q_values.shape[-1]) * q_values, axis=(1, 2))
