"""PPO's losses. In a batch, `old_*` is what the networks gave when the steps were collected."""

from keras import ops

from rollyard.agents.nn.layers import Layers, Tensor
from rollyard.agents.nn.policy_gradient import categorical, clipped_objective, gaussian
from rollyard.agents.nn.sgd import Batch
from rollyard.agents.ppo.config import PPOConfig
from rollyard.agents.ppo.memory import unrolled
from rollyard.agents.ppo.networks import LOG_STD, ActorCritic

ACTOR_TERMS = ("policy_loss", "entropy", "approx_kl", "clip_fraction")
CRITIC_TERMS = ("value_loss",)


def actor_loss(model: ActorCritic, layers: Layers, batch: Batch) -> tuple[Tensor, list[Tensor]]:
    log_p, entropy = log_prob_and_entropy(model, layers, batch)
    advantage, clip = batch["advantage"], batch["clip_range"]
    log_ratio = log_p - batch["old_log_p"]
    ratio = ops.exp(log_ratio)
    policy_loss = -ops.mean(clipped_objective(ratio, advantage, clip))
    entropy = ops.mean(entropy)

    approx_kl = ops.mean(ratio - 1 - log_ratio)
    clip_fraction = ops.mean(ops.cast(ops.abs(ratio - 1) > clip, "float32"))
    loss = policy_loss - batch["ent_coef"] * entropy
    return loss, [policy_loss, entropy, approx_kl, clip_fraction]


def critic_loss(
    config: PPOConfig, model: ActorCritic, layers: Layers, batch: Batch
) -> tuple[Tensor, list[Tensor]]:
    model, inputs = unrolled(model, layers, "critic", batch["inputs"])
    value = model.critic(layers, inputs)
    if (clip := config.clip_range_vf) is not None:
        value = batch["old_value"] + ops.clip(value - batch["old_value"], -clip, clip)
    value_loss = ops.mean(ops.square(value - batch["target"]))
    return config.vf_coef * value_loss, [value_loss]


def shared_loss(
    config: PPOConfig, model: ActorCritic, layers: Layers, batch: Batch
) -> tuple[Tensor, list[Tensor]]:
    """Return the sum of both losses, for an actor and a critic that share an extractor."""
    model, inputs = model.after_shared_extractor(layers, batch["inputs"])
    actor, actor_terms = actor_loss(model, layers, batch | {"inputs": inputs})
    critic, critic_terms = critic_loss(config, model, layers, batch | {"inputs": inputs})
    return actor + critic, actor_terms + critic_terms


def log_prob_and_entropy(model: ActorCritic, layers: Layers, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the log-probability of the batch's actions and the policy's entropy, each `[row]`."""
    model, inputs = unrolled(model, layers, "actor", batch["inputs"])
    head = model.actor(layers, inputs)
    if not model.means:
        return categorical(head, model.options, batch)
    mean = head[:, model.logits :] if model.logits else head
    log_p, entropy = gaussian(mean, ops.zeros_like(mean) + layers.weights[LOG_STD], batch)
    if model.logits:  # the parts of an action are independent
        discrete_log_p, discrete_entropy = categorical(
            head[:, : model.logits], model.options, batch
        )
        return log_p + discrete_log_p, entropy + discrete_entropy
    return log_p, entropy
