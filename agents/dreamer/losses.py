"""The losses of the three world models, and of the actor and the value head that they share.

A model's loss is a weighted sum of named terms, and each term is a mean over the batch's rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from keras import ops

from rollyard.agents.dreamer.config import DreamerConfig, InverseConfig, TIAConfig
from rollyard.agents.dreamer.networks import (
    RSSM,
    UNIFORM_SHARE,
    Heads,
    Latent,
    Normal,
    distractor_rssm,
    feature,
    task_rssm,
)
from rollyard.agents.dreamer.preprocessing import Shapes
from rollyard.agents.dreamer.unrolling import (
    Imagined,
    Noise,
    Observed,
    as_rows,
    by_time,
    existing_options,
    imagine,
    log_probabilities,
    observe,
)
from rollyard.agents.nn.fast_ops import sum_of_squares
from rollyard.agents.nn.layers import Layers, Tensor, Tensors

FitAdversary: TypeAlias = Callable[[Callable[[Layers], Tensor]], Layers]
"""Trains TIA's adversary on a loss, and returns the model's layers with its new weights."""
# TIA's weights, for each value of an image
_REWARD_WEIGHT, _HIDING_WEIGHT, _OPENING_WEIGHT = 1 / 128, 5 / 128, 0.02


class Term(NamedTuple):
    value: Tensor
    weight: Tensor = 1.0


Losses: TypeAlias = tuple[dict[str, Term], Observed]
"""A model's terms, and the task RSSM's states, from which imagination starts."""


@dataclass(frozen=True)
class Dreamer:
    """Dreamer (Hafner et al., 2020) reconstructs the observation from its state."""

    config: DreamerConfig
    shapes: Shapes

    @property
    def task(self) -> RSSM:
        return task_rssm(self.config, self.shapes)

    @property
    def heads(self) -> Heads:
        return Heads(self.config, self.shapes)

    def losses(self, layers: Layers, batch: Tensors, noise: Noise, fit: FitAdversary) -> Losses:
        targets = self.task.encoders.targets(layers, batch)
        seen = observe(layers, self.task, batch, targets, noise, self.config.batch_length)
        decoded = self.task.encoders.decode(layers, "model.decoder", seen.state)
        terms = {"image_loss": Term(_reconstruction(layers, decoded, targets))}
        return terms | self._task_terms(layers, batch, seen), seen

    def _task_terms(self, layers: Layers, batch: Tensors, seen: Observed) -> dict[str, Term]:
        """Return the KL and the losses of the heads that imagination needs, in all models."""
        c, heads = self.config, self.heads
        terms = {"div": Term(self._kl_loss(seen), c.kl_scale)}
        reward = heads.reward(layers, seen.state)
        terms["reward_loss"] = Term(_reward_loss(reward, batch), self._reward_scale(batch))
        if c.pcont:
            logit = heads.continues(layers, seen.state)
            terms["pcont_loss"] = Term(_bernoulli_nll(logit, batch["continues"]), c.pcont_scale)
        if self.shapes.has_masks:
            logits = heads.mask(layers, seen.state)
            terms["mask_loss"] = Term(_bernoulli_nll(logits, batch["allowed"]))
        return terms

    def _reward_scale(self, batch: Tensors) -> Tensor:
        return self.config.reward_scale

    def _kl_loss(self, seen: Observed) -> Tensor:
        q, p, free_nats = seen.posterior, seen.prior, self.config.free_nats
        if not self.config.kl_balance:
            return ops.maximum(ops.mean(_kl(q, p)), free_nats)
        dynamics = ops.maximum(_kl(_stop_gradient(q), p), free_nats)
        representation = ops.maximum(_kl(q, _stop_gradient(p)), free_nats)
        return ops.mean(dynamics + 0.1 * representation)


@dataclass(frozen=True)
class Inverse(Dreamer):
    """Inverse-Dreamer has no decoder, and predicts the action between two observations."""

    config: InverseConfig

    def losses(self, layers: Layers, batch: Tensors, noise: Noise, fit: FitAdversary) -> Losses:
        c, shapes = self.config, self.shapes
        targets = self.task.encoders.targets(layers, batch)
        seen = observe(layers, self.task, batch, targets, noise, c.batch_length)
        step = seen.embedding.shape[0] // c.batch_length  # rows from one time to the next
        # From embeddings, not states: a state has been told the action, and could just repeat it.
        pairs = ops.concatenate([seen.embedding[:-step], seen.embedding[step:]], axis=-1)
        predicted = self.heads.head(
            layers, "model.action", pairs, c.action_layers, shapes.action, "glorot"
        )
        action, not_first = batch["action"][step:], batch["not_first"][step:]
        (one_hot, numbers), (logits, means) = shapes.split(action), shapes.split(predicted)
        exists = existing_options(shapes).ravel()
        errors = [-one_hot * log_probabilities(shapes, logits, exists)] if shapes.options else []
        errors += [0.5 * ops.square(means - numbers)] if shapes.numbers else []
        loss = _added([ops.sum(not_first * error, axis=-1) for error in errors])
        terms = {"action_loss": Term(ops.mean(loss))}
        return terms | self._task_terms(layers, batch, seen), seen


class Mixture(NamedTuple):
    """TIA's two reconstructions, `[row, ..., channel]`, and a mask that is 1 for the task's."""

    task: Tensor
    distractor: Tensor
    mask: Tensor

    @property
    def joint(self) -> Tensor:
        return self.distractor + self.mask * (self.task - self.distractor)


@dataclass(frozen=True)
class TIA(Dreamer):
    """In TIA (Fu et al., 2021), a task model and a distractor model reconstruct together.

    An adversary predicts the reward from the distractor's state, which is trained to defeat it.
    """

    config: TIAConfig

    @property
    def distractor(self) -> RSSM:
        return distractor_rssm(self.config, self.shapes)

    def losses(self, layers: Layers, batch: Tensors, noise: Noise, fit: FitAdversary) -> Losses:
        c = self.config
        targets = self.task.encoders.targets(layers, batch)
        task = observe(layers, self.task, batch, targets, noise, c.batch_length)
        other = observe(layers, self.distractor, batch, targets, noise, c.batch_length)

        def adversary_loss(layers: Layers, state: Tensor) -> Tensor:
            return _reward_loss(self.heads.reward(layers, state, "disen_reward"), batch)

        fixed = ops.stop_gradient(layers.to_float32(other.state))
        fitted = fit(lambda adversary: adversary_loss(adversary, fixed))
        mixtures = self.mix(layers, task.state, other.state)
        joint = {key: mixture.joint for key, mixture in mixtures.items()}
        alone = self.distractor.encoders.decode(layers, "disen.decoder", other.state)
        hiding = self._scale(c.disen_neg_rew_scale, _HIDING_WEIGHT, batch)
        terms = self._task_terms(layers, batch, task) | {
            "image_loss": Term(_reconstruction(layers, joint, targets)),
            "disen_div": Term(self._kl_loss(other), c.disen_kl_scale),
            "disen_only_loss": Term(_reconstruction(layers, alone, targets), c.disen_rec_scale),
            "disen_reward_loss": Term(adversary_loss(fitted, other.state), -hiding),
        }
        if c.crisp_mask and self.shapes.images:
            # Where both pictures could show the same, nothing else would close the mask.
            opened = [
                image.shape[-1] * _gaussian_nll(layers.to_float32(mixtures[key].mask), 0.0)
                for key, image in self.shapes.named_images.items()
            ]
            terms["opening_loss"] = Term(_added(opened), _OPENING_WEIGHT)
        return terms, task

    def mix(self, layers: Layers, task: Tensor, distractor: Tensor) -> dict[str, Mixture]:
        """Decode both states. Half of each decoder's channels are features for the mask."""
        of_task = self.task.encoders.decode(layers, "decode.task", task, times=2)
        of_other = self.distractor.encoders.decode(layers, "decode.distractor", distractor, times=2)
        mixtures = {}
        for key in of_task:
            image, for_mask = ops.split(of_task[key], 2, axis=-1)
            other, other_for_mask = ops.split(of_other[key], 2, axis=-1)
            both = ops.concatenate([for_mask, other_for_mask], axis=-1)
            logit = layers.dense(f"decode.mask.{key}", ops.reshape(both, (-1, both.shape[-1])), 1)
            if self.config.crisp_mask and key != "vector":
                # Bytes reach 0.5. Standard scores, which the targets divide by 4, reach about 8.
                bound = 2.0 if self.shapes.named_images[key].standardized else 0.5
                image, other, logit = bound * ops.tanh(image), bound * ops.tanh(other), logit - 3
            mask = ops.reshape(ops.sigmoid(logit), (-1, *both.shape[1:-1], 1))
            mixtures[key] = Mixture(image, other, mask)
        return mixtures

    def _reward_scale(self, batch: Tensors) -> Tensor:
        return self._scale(self.config.reward_scale, _REWARD_WEIGHT, batch)

    def _scale(self, given: float | None, per_value: float, batch: Tensors) -> Tensor:
        """A picture's loss grows with its values, and a reward's with the rewards' variance."""
        values = sum(math.prod(image.shape) for image in self.shapes.images)
        if given is None and values and self.config.normalize:
            return per_value * values / batch["reward_variance"]
        return 1.0 if given is None else given


def model_for(config: DreamerConfig, shapes: Shapes) -> Dreamer:
    if isinstance(config, TIAConfig):
        return TIA(config, shapes)
    return Inverse(config, shapes) if isinstance(config, InverseConfig) else Dreamer(config, shapes)


class Trajectories(NamedTuple):
    """Imagined trajectories, `[horizon, start, ...]`. Each starts at a state of the batch."""

    states: Tensor
    """The state that each step leaves."""
    steps: Imagined
    returns: Tensor
    baselines: Tensor
    weights: Tensor
    """Each step's cumulative discount, which includes the chance that the episode continues."""


def imagine_trajectories(
    layers: Layers, heads: Heads, start: Latent, continues: Tensor, noise: Noise
) -> Trajectories:
    """Imagine trajectories, with λ-returns that bootstrap from the value head in `layers`."""
    c = heads.config
    steps, first = imagine(layers, heads, start, noise), feature(layers, start)
    reached = as_rows(steps.state)
    value = c.value_scale * by_time(heads.value(layers, reached), c.horizon)
    reward = by_time(heads.reward(layers, reached), c.horizon)
    alive = ops.sigmoid(heads.continues(layers, reached)) if c.pcont else ops.ones_like(reward)
    discount = c.discount * ops.reshape(alive, reward.shape)
    weights = ops.cumprod(ops.concatenate([continues[None], discount[:-1]]), axis=0)
    returns = lambda_returns(reward, discount, value, c.disclam)
    states = ops.concatenate([first[None], steps.state[:-1]])
    baselines = ops.concatenate([c.value_scale * heads.value(layers, first)[None], value[:-1]])
    return Trajectories(states, steps, returns, baselines, ops.stop_gradient(weights))


def lambda_returns(reward: Tensor, discount: Tensor, value: Tensor, lam: float) -> Tensor:
    """Return each step's λ-return, from the reward, discount and value of the state it reaches."""
    known = ops.unstack(reward + (1 - lam) * discount * value)
    returns = [value[-1]]
    for part, carried in zip(known[::-1], ops.unstack(lam * discount)[::-1], strict=True):
        returns.append(part + carried * returns[-1])
    return ops.stack(returns[:0:-1])


def actor_loss(
    layers: Layers, heads: Heads, imagined: Trajectories, return_range: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the actor's loss and its entropy.

    Discrete parts learn by REINFORCE, and continuous ones by gradients through the dynamics.
    """
    c, shapes = heads.config, heads.shapes
    actor = as_rows(imagined.steps.actor)
    if not shapes.numbers:  # the trajectories have no gradient, and one large pass is the fastest
        actor = heads.actor(layers, ops.stop_gradient(as_rows(imagined.states)))
    logits, rest = shapes.split(actor)
    entropies, objectives = [], []
    if shapes.options:
        allowed = as_rows(imagined.steps.allowed)
        log_p = log_probabilities(shapes, logits, allowed, UNIFORM_SHARE)
        entropies.append(-ops.sum(allowed * ops.exp(log_p) * log_p, axis=-1))
        one_hot, _ = shapes.split(layers.to_float32(as_rows(imagined.steps.action)))
        taken = ops.sum(log_p * one_hot, axis=-1)
        advantage = ops.stop_gradient(as_rows(imagined.returns - imagined.baselines)[:, 0])
        objectives.append(taken * advantage)
    if shapes.numbers:
        entropies.append(_squashed_entropy(heads.before_tanh(ops, rest)))
        objectives.append(as_rows(imagined.returns)[:, 0])
    entropy, objective = _added(entropies), _added(objectives)
    if c.normalize_returns:
        objective /= ops.maximum(return_range, 1.0)
    weights = as_rows(imagined.weights)[:, 0]
    return -ops.mean(weights * (objective + c.actor_entropy * entropy)), ops.mean(entropy)


def value_loss(layers: Layers, heads: Heads, imagined: Trajectories) -> Tensor:
    states, returns = (ops.stop_gradient(as_rows(x)) for x in (imagined.states, imagined.returns))
    error = heads.value(layers, states) - returns / heads.config.value_scale
    return 0.5 * ops.mean(as_rows(imagined.weights) * ops.square(error))


def _squashed_entropy(normal: Normal) -> Tensor:
    """Return the entropy of tanh of a Gaussian, with the slope of tanh taken at the mean.

    The slope's term pulls a mean back from where tanh is flat, and returns give it no gradient.
    """
    log_slope = 2 * (math.log(2) - normal.mean - ops.softplus(-2 * normal.mean))
    return ops.sum(ops.log(normal.std) + 0.5 * math.log(math.tau * math.e) + log_slope, axis=-1)


def _added(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _gaussian_nll(predicted: Tensor, true: Tensor) -> Tensor:
    """Return a unit Gaussian's negative log-likelihood, less its constant, summed within a row."""
    return 0.5 * sum_of_squares(predicted - true) / predicted.shape[0]


def _bernoulli_nll(logits: Tensor, true: Tensor) -> Tensor:
    return ops.sum(ops.softplus(logits) - true * logits) / true.shape[0]


def _reward_loss(predicted: Tensor, batch: Tensors) -> Tensor:
    """An episode's first row is left out. No step led to it, so its reward of 0 is a filler."""
    return _gaussian_nll(batch["not_first"] * predicted, batch["not_first"] * batch["reward"])


def _reconstruction(layers: Layers, decoded: Tensors, targets: Tensors) -> Tensor:
    return sum(_gaussian_nll(layers.to_float32(decoded[key]), targets[key]) for key in targets)


def _kl(q: Normal, p: Normal) -> Tensor:
    ratio, shift = q.std / p.std, (q.mean - p.mean) / p.std
    return ops.sum(0.5 * (ops.square(ratio) + ops.square(shift) - 1) - ops.log(ratio), axis=-1)


def _stop_gradient(normal: Normal) -> Normal:
    return Normal(*map(ops.stop_gradient, normal))
