"""PPO's loss for a cohort. Every array of a batch is `[member, row, ...]`."""

from keras import ops

from rollyard.agents.mlsh.networks import Network
from rollyard.agents.nn import distributions
from rollyard.agents.nn.backend import Tensor
from rollyard.agents.nn.sgd import Batch
from rollyard.agents.ppo.losses import clipped_objective

TERMS = ("policy_loss", "value_loss", "entropy")


def ensemble_loss(
    network: Network, clip: float, ent_coef: float, batch: Batch, old: Tensor, parameters: Tensor
) -> tuple[Tensor, Tensor]:
    """Members share nothing, so the gradient of their sum is each one's own.

    `weight` is 0 for padding, and otherwise 1 over the member's rows on all ranks. The ranks'
    gradients, and their terms `[member, term]`, then add up to the mean.
    """
    weights = network.unflatten(parameters, ops=ops)
    log_p, entropy = _judge(network, weights, batch)
    old_log_p, _ = _judge(network, network.unflatten(old, ops=ops), batch)
    # Padding holds another member's action, whose ratio may overflow.
    ratio = ops.exp(ops.where(batch["weight"] > 0, log_p - old_log_p, 0))
    policy_loss = -clipped_objective(ratio, batch["advantage"], clip)
    value = network.run(weights, "critic", batch["inputs"], ops)[..., 0]
    value_loss = ops.square(value - batch["target"])

    loss = ops.sum(batch["weight"] * (policy_loss + 0.5 * value_loss - ent_coef * entropy))
    terms = [ops.sum(batch["weight"] * x, axis=1) for x in (policy_loss, value_loss, entropy)]
    return loss, ops.stack(terms, axis=1)


def _judge(network: Network, weights: dict[str, Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
    """The actions' log-probabilities, and the entropies."""
    head = network.run(weights, "actor", batch["inputs"], ops)
    if network.gaussian:
        return distributions.gaussian(head, weights["log_std"], batch["action"])
    logits = ops.reshape(head, (*head.shape[:2], *network.action))
    action = ops.one_hot(batch["action"], network.action[1])
    return distributions.categorical(logits, batch.get("allowed", True), action)
