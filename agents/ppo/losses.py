"""PPO's two losses. `old_*` is what the networks said when the steps were collected."""

from keras import ops

from rollyard.agents.nn.backend import Tensor
from rollyard.agents.nn.sgd import Batch
from rollyard.agents.ppo.config import PPOConfig
from rollyard.agents.ppo.networks import ActorNetwork, CriticNetwork

ACTOR_TERMS = ("policy_loss", "entropy", "approx_kl", "clip_fraction")
CRITIC_TERMS = ("value_loss",)


def clipped_objective(ratio: Tensor, advantage: Tensor, clip: Tensor) -> Tensor:
    return ops.minimum(ratio * advantage, ops.clip(ratio, 1 - clip, 1 + clip) * advantage)


def actor_loss(
    actor: ActorNetwork, batch: Batch, schedule: dict[str, Tensor], parameters: Tensor
) -> tuple[Tensor, list[Tensor]]:
    log_p, entropy = actor.judge(parameters, batch)
    advantage, clip = batch["advantage"], schedule["clip_range"]
    log_ratio = log_p - batch["old_log_p"]
    ratio = ops.exp(log_ratio)
    policy_loss = -ops.mean(clipped_objective(ratio, advantage, clip))
    entropy = ops.mean(entropy)

    approx_kl = ops.mean(ratio - 1 - log_ratio)
    clip_fraction = ops.mean(ops.cast(ops.abs(ratio - 1) > clip, "float32"))
    loss = policy_loss - schedule["ent_coef"] * entropy
    return loss, [policy_loss, entropy, approx_kl, clip_fraction]


def critic_loss(
    config: PPOConfig,
    critic: CriticNetwork,
    batch: Batch,
    schedule: dict[str, Tensor],
    parameters: Tensor,
) -> tuple[Tensor, list[Tensor]]:
    value = critic.value(parameters, batch["inputs"])
    if (clip := config.clip_range_vf) is not None:
        value = batch["old_value"] + ops.clip(value - batch["old_value"], -clip, clip)
    value_loss = ops.mean(ops.square(value - batch["target"]))
    return config.vf_coef * value_loss, [value_loss]
