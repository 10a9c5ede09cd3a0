"""SAC's losses. Each also returns the terms to report, and batch normalisation's statistics."""

import math
from typing import NamedTuple

import numpy as np
from keras import ops

from rollyard.agents.nn.layers import Layers, Tensor, Tensors
from rollyard.agents.nn.sgd import Batch
from rollyard.agents.off_policy.scaling import LARGEST_RETURN
from rollyard.agents.sac.networks import ATOMS, SUPPORT, SACNetworks

_CLONED_STD = 0.2


class LossReport(NamedTuple):
    terms: Tensors
    statistics: Tensors
    """The means and variances that batch normalisation has found, by the names of its weights."""


def critic_loss(
    model: SACNetworks,
    layers: Layers,
    target_layers: Layers,
    batch: Batch,
    features: Tensor,
    next_features: Tensor,
    alpha: Tensor,
) -> tuple[Tensor, LossReport]:
    """Fit each critic to reward + discount * (min Q'(s', a') - alpha * log p(a' | s'))."""
    next_action, next_log_p = sample(*model.actor(layers, next_features), batch["next_noise"])
    rows, statistics = features.shape[0], dict[str, Tensor]()
    if model.has_batch_norm:  # both ends of the transitions share their statistics, as in CrossQ
        both = ops.concatenate([features, next_features])
        actions = ops.concatenate([batch["numbers"], next_action])
        predicted = model.critics(layers, both, actions, statistics, slice(rows))
        following = model.critics(target_layers, both, actions, {}, slice(rows, None))
    else:
        predicted = model.critics(layers, features, batch["numbers"])
        following = model.critics(target_layers, next_features, next_action)
    following, discount = ops.stop_gradient(following), batch["discount"]
    reward = batch["reward"] - discount * alpha * ops.stop_gradient(next_log_p)

    next_values = values(model, following)
    target = reward + discount * ops.min(next_values, axis=0)
    terms = {"target_value": ops.mean(target)}
    if model.is_categorical:
        is_lowest = ops.one_hot(ops.argmin(next_values, axis=0), following.shape[0], axis=0)
        probabilities = ops.sum(is_lowest[..., None] * ops.softmax(following), axis=0)
        moved = reward[:, None] + discount[:, None] * SUPPORT
        cross_entropy = -ops.sum(project(moved, probabilities) * ops.log_softmax(predicted), -1)
        loss = ops.sum(ops.mean(cross_entropy, axis=1))
        terms["clip_fraction"] = ops.mean(ops.cast(ops.abs(target) > LARGEST_RETURN, "float32"))
    else:
        loss = 0.5 * ops.sum(ops.mean(ops.square(predicted[..., 0] - target), axis=1))
    return loss, LossReport(terms | {"critic_loss": loss}, statistics)


def actor_loss(
    model: SACNetworks, layers: Layers, batch: Batch, features: Tensor, alpha: Tensor
) -> tuple[Tensor, LossReport]:
    """Maximise min Q(s, a) - alpha * log p(a | s), with gradients through the sampled action.

    The distance to a clone's actions counts for more where values are large, as unscaled ones are.
    """
    statistics: Tensors = {}
    mean, log_std = model.actor(layers, features, statistics)
    action, log_p = sample(mean, log_std, batch["noise"])
    value = ops.min(values(model, model.critics(layers, features, action)), axis=0)
    loss = ops.mean(alpha * log_p - value)
    report = LossReport({"actor_loss": loss, "entropy": -ops.mean(log_p)}, statistics)
    if clone := batch.get("clone"):
        scale = ops.maximum(1.0, ops.mean(ops.abs(ops.stop_gradient(value))) / LARGEST_RETURN)
        loss += scale * ops.mean(clone["weight"] * _squared_distance(mean, clone["numbers"]))
    return loss, report


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: float) -> Tensor:
    """Raise the temperature while the entropy is below its target, and else lower it."""
    return log_alpha * (ops.stop_gradient(entropy) - target_entropy)


def cloning_loss(model: SACNetworks, layers: Layers, batch: Batch) -> tuple[Tensor, LossReport]:
    """Behaviour cloning: fit the deterministic action to the batch's, and keep some noise.

    A likelihood would explain the states that are hard to fit by noise, and neglect them.
    """
    statistics: Tensors = {}
    mean, log_std = model.actor(layers, model.features(layers, batch["inputs"]), statistics)
    loss = ops.mean(_squared_distance(mean, batch["numbers"]))
    loss += 0.01 * ops.mean(ops.square(log_std - math.log(_CLONED_STD)))
    return loss, LossReport({"cloning_loss": loss}, statistics)


def sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the action tanh(mean + std * noise), and its log-probability, `[row]`."""
    unsquashed = mean + ops.exp(log_std) * noise
    gaussian = -0.5 * (ops.square(noise) + math.log(math.tau)) - log_std
    # log(1 - tanh(u)^2), in a form that stays finite.
    log_slope = 2 * (math.log(2) - unsquashed - ops.softplus(-2 * unsquashed))
    return ops.tanh(unsquashed), ops.sum(gaussian - log_slope, axis=-1)


def values(model: SACNetworks, outputs: Tensor) -> Tensor:
    """Return the values `[critic, row]` that the critics' outputs stand for."""
    if model.is_categorical:
        return ops.sum(ops.softmax(outputs) * SUPPORT, axis=-1)
    return outputs[..., 0]


def project(moved: Tensor, probabilities: Tensor) -> Tensor:
    """Share each moved atom's probability between the two nearest atoms of `SUPPORT`.

    All are `[row, atom]`. This is the projection of Bellemare et al. (2017, equation 7).
    """
    rows, per_unit = moved.shape[0], (ATOMS - 1) / (2 * LARGEST_RETURN)
    place = ops.clip((moved + LARGEST_RETURN) * per_unit, 0, ATOMS - 1)
    lower = ops.minimum(ops.floor(place), ATOMS - 2)
    to_upper = probabilities * (place - lower)
    index = ops.cast(lower, "int32") + ATOMS * np.arange(rows, dtype=np.int32)[:, None]

    def summed(shares: Tensor) -> Tensor:
        return ops.segment_sum(ops.ravel(shares), ops.ravel(index), rows * ATOMS)

    shares = summed(probabilities - to_upper) + ops.roll(summed(to_upper), 1, axis=0)
    return ops.reshape(shares, (rows, ATOMS))


def _squared_distance(mean: Tensor, action: Tensor) -> Tensor:
    return ops.sum(ops.square(ops.tanh(mean) - action), axis=-1)
