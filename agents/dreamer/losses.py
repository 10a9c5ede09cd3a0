"""The three world models' losses. Each is a sum of named terms, and each term a mean over rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import keras
from keras import ops

from rollyard.agents.dreamer.behaviour import log_probabilities
from rollyard.agents.dreamer.config import DreamerConfig, InverseConfig, TIAConfig
from rollyard.agents.dreamer.heads import Heads
from rollyard.agents.dreamer.preprocessing import Shapes
from rollyard.agents.dreamer.rssm import Normal, Stream, distractor_stream, task_stream
from rollyard.agents.dreamer.unrolling import Batch, Noise, Observed, observe
from rollyard.agents.nn.backend import Tensor
from rollyard.agents.nn.layers import Layers

Sparring: TypeAlias = Callable[[Callable[[Layers], Tensor]], Layers]
"""Trains the adversary on a loss, and returns the model's layers with its new weights."""


class Term(NamedTuple):
    value: Tensor
    weight: float = 1.0


Losses: TypeAlias = tuple[dict[str, Term], Observed]
"""The terms, and the task stream's states, from which imagination starts."""


@dataclass(frozen=True)
class Dreamer:
    config: DreamerConfig
    shapes: Shapes

    @property
    def task(self) -> Stream:
        return task_stream(self.config, self.shapes)

    @property
    def heads(self) -> Heads:
        return Heads(self.config, self.shapes)

    def losses(self, layers: Layers, batch: Batch, noise: Noise, spar: Sparring) -> Losses:
        targets = self.task.encoders.targets(layers, batch)
        seen = observe(layers, self.task, batch, targets, noise, self.config.batch_length)
        decoded = self.task.encoders.decode(layers, "model.decoder", seen.state)
        terms = {"image_loss": Term(_mismatch(layers, decoded, targets))}
        return terms | self._task_terms(layers, batch, seen), seen

    def _task_terms(self, layers: Layers, batch: Batch, seen: Observed) -> dict[str, Term]:
        c, heads = self.config, self.heads
        terms = {
            "div": Term(self._divergence(seen), c.kl_scale),
            "reward_loss": Term(
                _error(heads.reward(layers, seen.state), batch["reward"]), c.reward_scale
            ),
        }
        if c.pcont:
            logit = heads.goes_on(layers, seen.state)
            surprise = ops.softplus(logit) - batch["goes_on"] * logit
            terms["pcont_loss"] = Term(ops.mean(surprise), c.pcont_scale)
        return terms

    def _divergence(self, seen: Observed) -> Tensor:
        q, p, floor = seen.posterior, seen.prior, self.config.free_nats
        if not self.config.kl_balance:
            return ops.maximum(ops.mean(_kl(q, p)), floor)
        dynamics = ops.maximum(_kl(_fixed(q), p), floor)
        representation = ops.maximum(_kl(q, _fixed(p)), floor)
        return ops.mean(dynamics + 0.1 * representation)


@dataclass(frozen=True)
class Inverse(Dreamer):
    """No decoder: it tells which action led from one observation to the next."""

    config: InverseConfig

    def losses(self, layers: Layers, batch: Batch, noise: Noise, spar: Sparring) -> Losses:
        c = self.config
        seen = observe(
            layers,
            self.task,
            batch,
            self.task.encoders.targets(layers, batch),
            noise,
            c.batch_length,
        )
        step = seen.embedding.shape[0] // c.batch_length  # rows from one time to the next
        # From embeddings, not states: a state has been told the action, and could just repeat it.
        pairs = ops.concatenate([seen.embedding[:-step], seen.embedding[step:]], axis=-1)
        guess = self.heads.head(
            layers, "model.action", pairs, c.action_layers, self.shapes.action, "glorot"
        )
        action, follows = batch["action"][step:], batch["follows"][step:]
        if self.shapes.options:
            wrong = -action * log_probabilities(self.shapes, guess)
        else:
            wrong = 0.5 * ops.square(guess - action)
        terms = {"action_loss": Term(ops.mean(ops.sum(follows * wrong, axis=-1)))}
        return terms | self._task_terms(layers, batch, seen), seen


class Mixture(NamedTuple):
    """`[row, ..., channel]`. The mask has one channel, and is 1 where the task stream is shown."""

    task: Tensor
    distractor: Tensor
    mask: Tensor

    @property
    def joint(self) -> Tensor:
        return self.distractor + self.mask * (self.task - self.distractor)


@dataclass(frozen=True)
class TIA(Dreamer):
    """Two streams explain the observation together, and the reward is kept out of one."""

    config: TIAConfig

    @property
    def distractor(self) -> Stream:
        return distractor_stream(self.config, self.shapes)

    def losses(self, layers: Layers, batch: Batch, noise: Noise, spar: Sparring) -> Losses:
        c, reward = self.config, batch["reward"]
        targets = self.task.encoders.targets(layers, batch)
        task = observe(layers, self.task, batch, targets, noise, c.batch_length)
        other = observe(layers, self.distractor, batch, targets, noise, c.batch_length)

        def adversarys_error(layers: Layers, state: Tensor) -> Tensor:
            return _error(self.heads.reward(layers, state, owner="disen_reward"), reward)

        fixed = ops.stop_gradient(layers.widen(other.state))
        sparred = spar(lambda adversary: adversarys_error(adversary, fixed))
        joint = {key: mix.joint for key, mix in self.mix(layers, task.state, other.state).items()}
        alone = self.distractor.encoders.decode(layers, "disen.decoder", other.state)
        return self._task_terms(layers, batch, task) | {
            "image_loss": Term(_mismatch(layers, joint, targets)),
            "disen_div": Term(self._divergence(other), c.disen_kl_scale),
            "disen_only_loss": Term(_mismatch(layers, alone, targets), c.disen_rec_scale),
            "disen_reward_loss": Term(
                adversarys_error(sparred, other.state), -c.disen_neg_rew_scale
            ),
        }, task

    def mix(self, layers: Layers, task: Tensor, distractor: Tensor) -> dict[str, Mixture]:
        ours = self.task.encoders.decode(layers, "decode.task", task, times=2)
        theirs = self.distractor.encoders.decode(layers, "decode.distractor", distractor, times=2)
        mixtures = {}
        for key in ours:
            (shown, hint), (other, other_hint) = (
                ops.split(x[key], 2, axis=-1) for x in (ours, theirs)
            )
            hints = ops.concatenate([hint, other_hint], axis=-1)
            logit = layers.dense(f"decode.mask.{key}", ops.reshape(hints, (-1, hints.shape[-1])), 1)
            if self.config.crisp_mask and key != "vector":
                shown, other, logit = 0.5 * ops.tanh(shown), 0.5 * ops.tanh(other), logit - 3
            mask = ops.reshape(ops.sigmoid(logit), (-1, *hints.shape[1:-1], 1))
            mixtures[key] = Mixture(shown, other, mask)
        return mixtures


def model_for(config: DreamerConfig, shapes: Shapes) -> Dreamer:
    if isinstance(config, TIAConfig):
        return TIA(config, shapes)
    return Inverse(config, shapes) if isinstance(config, InverseConfig) else Dreamer(config, shapes)


def _error(predicted: Tensor, true: Tensor) -> Tensor:
    """A unit Gaussian's negative log-likelihood, less its constant, summed within a row."""
    return 0.5 * ops.sum(ops.square(predicted - true)) / true.shape[0]


def _mismatch(layers: Layers, decoded: Batch, targets: Batch) -> Tensor:
    return sum(_error(layers.widen(decoded[key]), targets[key]) for key in targets)


def _kl(q: Normal, p: Normal) -> Tensor:
    ratio, shift = q.std / p.std, (q.mean - p.mean) / p.std
    return ops.sum(0.5 * (ops.square(ratio) + ops.square(shift) - 1) - ops.log(ratio), axis=-1)


def _fixed(normal: Normal) -> Normal:
    fixed: Normal = keras.tree.map_structure(ops.stop_gradient, normal)
    return fixed
