"""PPO's loss for an ensemble. Every array of a batch is `[member, row, ...]`."""

from keras import ops

from rollyard.agents.mlsh.networks import MLSHActorCritic
from rollyard.agents.nn.layers import Layers, Tensor, Tensors
from rollyard.agents.nn.policy_gradient import categorical, clipped_objective, gaussian

TERMS = ("policy_loss", "value_loss", "entropy")


def ensemble_loss(
    network: MLSHActorCritic, clip: float, ent_coef: float, batch: Tensors, old: Tensor, new: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the sum of the members' losses at `new [member, parameter]`, and `[member, term]`.

    Members share no weights, so the gradient of the sum holds each member's own gradient.
    `weight` is 0 for padding, and otherwise 1 over the member's rows on all ranks, so the ranks'
    gradients and terms add up to the mean.
    """
    layers, old_layers = (Layers(network.layout.unflatten(x, ops=ops), ops) for x in (new, old))
    log_p, entropy = _log_prob_and_entropy(network, layers, batch)
    old_log_p, _ = _log_prob_and_entropy(network, old_layers, batch)
    # Padding holds another member's action, whose ratio may overflow.
    ratio = ops.exp(ops.where(batch["weight"] > 0, log_p - old_log_p, 0))
    policy_loss = -clipped_objective(ratio, batch["advantage"], clip)
    value = network.forward(layers, "critic", batch["inputs"])[..., 0]
    value_loss = ops.square(value - batch["target"])

    loss = ops.sum(batch["weight"] * (policy_loss + 0.5 * value_loss - ent_coef * entropy))
    terms = [ops.sum(batch["weight"] * x, axis=1) for x in (policy_loss, value_loss, entropy)]
    return loss, ops.stack(terms, axis=1)


def _log_prob_and_entropy(
    network: MLSHActorCritic, layers: Layers, batch: Tensors
) -> tuple[Tensor, Tensor]:
    head = network.forward(layers, "actor", batch["inputs"])
    if network.gaussian:
        return gaussian(head, layers.weights["log_std"], batch)
    return categorical(head, network.head_shape, batch)
