"""The actor and the value head, which learn in imagination. Arrays are `[time, start, ...]`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops

from rollyard.agents.dreamer.config import DreamerConfig
from rollyard.agents.dreamer.heads import UNIFORM_SHARE, Heads
from rollyard.agents.dreamer.preprocessing import Shapes
from rollyard.agents.dreamer.rssm import Latent, feature, sampled, task_stream
from rollyard.agents.dreamer.unrolling import Noise, as_rows, by_time
from rollyard.agents.nn import backend
from rollyard.agents.nn.backend import Tensor
from rollyard.agents.nn.layers import Layers


class Dream(NamedTuple):
    """`horizon` steps. The first state is a real one."""

    states: Tensor
    actions: Tensor
    returns: Tensor
    baselines: Tensor
    weights: Tensor
    """How likely, and how little discounted, each step is."""


@dataclass(frozen=True)
class Behaviour:
    config: DreamerConfig
    shapes: Shapes

    @property
    def heads(self) -> Heads:
        return Heads(self.config, self.shapes)

    def dream(self, layers: Layers, start: Latent, goes_on: Tensor, noise: Noise) -> Dream:
        """The value head in `layers` is the one that returns bootstrap from."""
        c, heads = self.config, self.heads
        states, actions = self._imagine(layers, start, noise)
        value = c.value_scale * by_time(heads.value(layers, as_rows(states)), c.horizon + 1)
        reached = as_rows(states[1:])
        reward = by_time(heads.reward(layers, reached), c.horizon)
        alive = ops.sigmoid(heads.goes_on(layers, reached)) if c.pcont else ops.ones_like(reward)
        discount = c.discount * ops.reshape(alive, reward.shape)
        weights = ops.cumprod(ops.concatenate([goes_on[None], discount[:-1]]), axis=0)
        returns = lambda_returns(reward, discount, value[1:], c.disclam)
        return Dream(states[:-1], actions, returns, value[:-1], ops.stop_gradient(weights))

    def actor_loss(self, layers: Layers, dream: Dream, spread: Tensor) -> tuple[Tensor, Tensor]:
        """With the entropy. Only for continuous actions do gradients pass through the dream."""
        c, heads = self.config, self.heads
        actor = heads.actor(layers, ops.stop_gradient(as_rows(dream.states)))
        if self.shapes.options:
            log_p = log_probabilities(self.shapes, actor, UNIFORM_SHARE)
            entropy = -ops.sum(_existing(self.shapes).ravel() * ops.exp(log_p) * log_p, axis=-1)
            taken = ops.sum(log_p * layers.widen(as_rows(dream.actions)), axis=-1)
            objective = taken * ops.stop_gradient(as_rows(dream.returns - dream.baselines)[:, 0])
        else:
            std = heads.before_tanh(layers, actor).std
            entropy = ops.sum(ops.log(std) + 0.5 * math.log(math.tau * math.e), axis=-1)
            objective = as_rows(dream.returns)[:, 0]
        if c.normalize_returns:
            objective /= ops.maximum(spread, 1.0)
        weights = as_rows(dream.weights)[:, 0]
        return -ops.mean(weights * (objective + c.actor_entropy * entropy)), ops.mean(entropy)

    def value_loss(self, layers: Layers, dream: Dream) -> Tensor:
        states, returns = (ops.stop_gradient(as_rows(x)) for x in (dream.states, dream.returns))
        error = self.heads.value(layers, states) - returns / self.config.value_scale
        return 0.5 * ops.mean(as_rows(dream.weights) * ops.square(error))

    def _imagine(self, layers: Layers, start: Latent, noise: Noise) -> tuple[Tensor, Tensor]:
        """`horizon + 1` states, and the actions between them."""
        stream, shapes = task_stream(self.config, self.shapes), self.shapes
        steps = (self.config.horizon, start.deter.shape[0])

        def step(before: tuple[Latent, Tensor], noises: list[Tensor]) -> tuple[Latent, Tensor]:
            state = ops.stop_gradient(feature(layers, before[0]))
            action = layers.narrow(self._act(layers, self.heads.actor(layers, state), noises[0]))
            deter = stream.advance(layers, before[0], action)
            return sampled(layers, deter, stream.prior(layers, deter), noises[1]), action

        draw = noise.gumbel if shapes.options else noise.normal
        noises = [draw(*steps, shapes.action), noise.normal(*steps, stream.stoch_size)]
        no_action = ops.zeros((steps[1], shapes.action), layers.dtype)
        latents, actions = backend.scan(step, (start, no_action), noises)
        return ops.concatenate([feature(layers, start)[None], feature(layers, latents)]), actions

    def _act(self, layers: Layers, actor: Tensor, noise: Tensor) -> Tensor:
        if not self.shapes.options:
            mean, std = self.heads.before_tanh(layers, actor)
            return ops.tanh(mean + std * noise)
        parts, options = _existing(self.shapes).shape
        scores = log_probabilities(self.shapes, actor, UNIFORM_SHARE) + noise
        chosen = ops.argmax(ops.reshape(scores, (-1, parts, options)), axis=-1)
        return ops.cast(
            ops.reshape(chosen[..., None] == np.arange(options, dtype=np.int32), scores.shape),
            "float32",
        )


def lambda_returns(reward: Tensor, discount: Tensor, value: Tensor, lam: float) -> Tensor:
    """Of each step, from the reward, discount and value of the state that it reaches."""
    known = ops.unstack(reward + (1 - lam) * discount * value)
    returns = [value[-1]]
    for part, carried in zip(known[::-1], ops.unstack(lam * discount)[::-1], strict=True):
        returns.append(part + carried * returns[-1])
    return ops.stack(returns[:0:-1])


def log_probabilities(shapes: Shapes, logits: Tensor, uniform_share: float = 0) -> Tensor:
    """`[row, part * option]`. An option that only pads its part gets a very low one."""
    exists = _existing(shapes)
    absent = (exists - 1) * np.float32(1e4)
    log_p = ops.log_softmax(ops.reshape(logits, (-1, *exists.shape)) + absent)
    if uniform_share:
        uniform = np.float32(uniform_share) / exists.sum(axis=1, keepdims=True)
        log_p = ops.log((1 - uniform_share) * ops.exp(log_p) + uniform) + absent
    return ops.reshape(log_p, logits.shape)


def _existing(shapes: Shapes) -> Tensor:
    """`[part, option]`: 1 for each option that there is."""
    return (np.arange(max(shapes.options)) < np.array(shapes.options)[:, None]).astype(np.float32)
