"""Unrolls the RSSM over time: along observed sequences, and in imagination under the actor.

A batch's arrays are `[time * batch, ...]`, with time first.
"""

from dataclasses import dataclass
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from rollyard.agents.dreamer.networks import (
    RSSM,
    UNIFORM_SHARE,
    Heads,
    Latent,
    Normal,
    feature,
    sample_latent,
    task_rssm,
)
from rollyard.agents.dreamer.preprocessing import Shapes
from rollyard.agents.nn import backend
from rollyard.agents.nn.layers import Layers, Tensor, Tensors
from rollyard.core.protocols import Array

SEEDS = 8
"""How many random draws an update may make."""


@dataclass
class Noise:
    """Draws random numbers on the device, from `seeds [SEEDS, 2]` that the host has derived."""

    seeds: Tensor
    _used: int = 0

    def normal(self, *shape: int) -> Tensor:
        return backend.normal(shape, self._next())

    def gumbel(self, *shape: int) -> Tensor:
        return -ops.log(-ops.log(ops.maximum(backend.uniform(shape, self._next()), 1e-20)))

    def _next(self) -> Tensor:
        self._used += 1
        return self.seeds[self._used - 1]


class Observed(NamedTuple):
    """What the RSSM infers for each row of a batch."""

    embedding: Tensor
    latent: Latent
    state: Tensor
    """The latent's `feature`."""
    posterior: Normal
    prior: Normal


def observe(
    layers: Layers, rssm: RSSM, batch: Tensors, targets: Tensors, noise: Noise, length: int
) -> Observed:
    """Infer a batch's states. Each sequence starts from zeros, as does each episode inside it."""
    embedding = rssm.embed(layers, targets)
    size = embedding.shape[0] // length

    def step(before: tuple[Latent, Normal], given: list[Tensor]) -> tuple[Latent, Normal]:
        embedding, action, not_first, noise = given
        deter = rssm.advance(layers, Latent(*(part * not_first for part in before[0])), action)
        posterior = rssm.posterior(layers, deter, embedding)
        return sample_latent(layers, deter, posterior, noise), posterior

    action = layers.to_dtype(batch["action"] * batch["not_first"])
    known = [embedding, action, layers.to_dtype(batch["not_first"])]
    inputs = [*(by_time(x, length) for x in known), noise.normal(length, size, rssm.stoch_size)]
    blank = ops.zeros((size, rssm.stoch_size))
    zeros = Latent(ops.zeros((size, rssm.deter_size), layers.dtype), layers.to_dtype(blank))
    latent, posterior = keras.tree.map_structure(
        as_rows, backend.scan(step, (zeros, Normal(blank, blank)), inputs)
    )
    # No step needs the prior, so it is computed for all of them at once.
    prior = rssm.prior(layers, latent.deter)
    return Observed(embedding, latent, feature(layers, latent), posterior, prior)


def imagine(layers: Layers, heads: Heads, start: Latent, noise: Noise) -> tuple[Tensor, Tensor]:
    """Return `horizon + 1` states from the prior, and the actor's actions between them."""
    rssm, shapes = task_rssm(heads.config, heads.shapes), heads.shapes
    steps = (heads.config.horizon, start.deter.shape[0])

    def step(before: tuple[Latent, Tensor], noises: list[Tensor]) -> tuple[Latent, Tensor]:
        actor = heads.actor(layers, ops.stop_gradient(feature(layers, before[0])))
        action = layers.to_dtype(_sample_action(heads, actor, noises[0]))
        deter = rssm.advance(layers, before[0], action)
        return sample_latent(layers, deter, rssm.prior(layers, deter), noises[1]), action

    draws = [noise.gumbel(*steps, shapes.one_hot)] if shapes.options else []
    draws += [noise.normal(*steps, shapes.numbers)] if shapes.numbers else []
    noises = [_joined(draws), noise.normal(*steps, rssm.stoch_size)]
    no_action = ops.zeros((steps[1], shapes.action), layers.dtype)
    latents, actions = backend.scan(step, (start, no_action), noises)
    return ops.concatenate([feature(layers, start)[None], feature(layers, latents)]), actions


def log_probabilities(shapes: Shapes, logits: Tensor, uniform_share: float = 0) -> Tensor:
    """Return `[row, part * option]`. An option that only pads its part gets a very low value."""
    exists = existing_options(shapes)
    absent = (exists - 1) * np.float32(1e4)
    log_p = ops.log_softmax(ops.reshape(logits, (-1, *exists.shape)) + absent)
    if uniform_share:
        uniform = np.float32(uniform_share) / exists.sum(axis=1, keepdims=True)
        log_p = ops.log((1 - uniform_share) * ops.exp(log_p) + uniform) + absent
    return ops.reshape(log_p, logits.shape)


def existing_options(shapes: Shapes) -> Array:
    """Return `[part, option]`, with 1 for each option that exists and 0 for padding."""
    exists: Array = np.arange(max(shapes.options)) < np.array(shapes.options)[:, None]
    return exists.astype(np.float32)


def by_time(rows: Tensor, length: int) -> Tensor:
    return ops.reshape(rows, (length, -1, *rows.shape[1:]))


def as_rows(sequences: Tensor) -> Tensor:
    return ops.reshape(sequences, (-1, *sequences.shape[2:]))


def _sample_action(heads: Heads, actor: Tensor, noise: Tensor) -> Tensor:
    """Return one-hot options from Gumbel noise, and then a squashed Gaussian's sample."""
    shapes, sampled = heads.shapes, []
    (logits, rest), (gumbel, normal) = shapes.split(actor), shapes.split(noise)
    if shapes.options:
        parts, options = existing_options(shapes).shape
        scores = log_probabilities(shapes, logits, UNIFORM_SHARE) + gumbel
        chosen = ops.argmax(ops.reshape(scores, (-1, parts, options)), axis=-1)
        one_hot = chosen[..., None] == np.arange(options, dtype=np.int32)
        sampled.append(ops.cast(ops.reshape(one_hot, scores.shape), "float32"))
    if shapes.numbers:
        mean, std = heads.before_tanh(ops, rest)
        sampled.append(ops.tanh(mean + std * normal))
    return _joined(sampled)


def _joined(columns: list[Tensor]) -> Tensor:
    return ops.concatenate(columns, axis=-1) if len(columns) > 1 else columns[0]
