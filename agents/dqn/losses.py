"""DQN's losses. Values of options are `[row, part, option]`."""

import math

from keras import ops

from rollyard.agents.dqn.networks import QNetwork
from rollyard.agents.nn.layers import Layers, Tensor, Tensors
from rollyard.agents.nn.policy_gradient import categorical
from rollyard.agents.nn.sgd import Batch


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
    """The Huber loss of the value of the batch's actions."""
    error = ops.abs(_value_of(batch["indices"], model.q_values(layers, batch["inputs"])) - target)
    loss = ops.mean(ops.where(error < 1, 0.5 * ops.square(error), error - 0.5))
    return loss, {"loss": loss, "target_value": ops.mean(target)}


def cloning_loss(model: QNetwork, layers: Layers, batch: Batch) -> tuple[Tensor, Tensors]:
    """Behaviour cloning: the cross-entropy of the batch's actions, with advantages as logits."""
    logits = ops.reshape(model.advantages(layers, batch["inputs"]), (-1, model.options.size))
    loss = -ops.mean(categorical(logits, model.options.shape, batch)[0])
    return loss, {"cloning_loss": loss}


def _value_of(action: Tensor, q_values: Tensor) -> Tensor:
    return ops.sum(ops.one_hot(action, q_values.shape[-1]) * q_values, axis=(1, 2))
