"""Unrolls the RSSM over time: along observed sequences, and in imagination under the actor.

A batch's arrays are `[time * batch, ...]`, with time first.
"""

import math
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

    def logistic(self, *shape: int) -> Tensor:
        uniform = ops.maximum(backend.uniform(shape, self._next()), 1e-20)
        return ops.log(uniform / (1 - uniform))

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
    embedding = rssm.embed(layers, rssm.encoders.cropped(targets))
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


class Imagined(NamedTuple):
    """One step in imagination, `[start, ...]`, or all of them, `[horizon, start, ...]`."""

    actor: Tensor
    """The actor's output in the state that the step leaves."""
    allowed: Tensor
    """`[..., part * option]`, with 1 for each option that the step could take."""
    action: Tensor
    latent: Latent
    state: Tensor
    """The `feature` of the latent that the step reaches."""


def imagine(layers: Layers, heads: Heads, start: Latent, noise: Noise) -> Imagined:
    """Take `horizon` steps with the actor's actions and the prior's states."""
    rssm, shapes = task_rssm(heads.config, heads.shapes), heads.shapes
    steps, rows = heads.config.horizon, start.deter.shape[0]

    def step(before: Imagined, draws: Tensors) -> Imagined:
        state = ops.stop_gradient(before.state)
        actor, allowed = heads.actor(layers, state), before.allowed
        if shapes.has_masks:
            allowed = _sample_mask(shapes, heads.mask(layers, state) + draws["mask"])
        action = layers.to_dtype(_sample_action(heads, actor, allowed, draws))
        deter = rssm.advance(layers, before.latent, action)
        latent = sample_latent(layers, deter, rssm.prior(layers, deter), draws["state"])
        return Imagined(actor, allowed, action, latent, feature(layers, latent))

    draws = {"options": noise.gumbel(steps, rows, shapes.one_hot)} if shapes.options else {}
    draws |= {"numbers": noise.normal(steps, rows, shapes.numbers)} if shapes.numbers else {}
    draws["state"] = noise.normal(steps, rows, rssm.stoch_size)
    draws |= {"mask": noise.logistic(steps, rows, shapes.one_hot)} if shapes.has_masks else {}
    first = Imagined(
        actor=ops.zeros((rows, shapes.one_hot + 2 * shapes.numbers)),
        allowed=ops.zeros((rows, shapes.one_hot)) + existing_options(shapes).ravel(),
        action=ops.zeros((rows, shapes.action), layers.dtype),
        latent=start,
        state=feature(layers, start),
    )
    imagined: Imagined = backend.scan(step, first, draws)
    return imagined


def log_probabilities(
    shapes: Shapes, logits: Tensor, allowed: Tensor, uniform_share: float = 0
) -> Tensor:
    """All are `[row, part * option]`. An option that is not `allowed` gets a very low value."""
    allowed = _by_part(shapes, allowed)
    absent = (allowed - 1) * 1e4
    log_p = ops.log_softmax(_by_part(shapes, logits) + absent)
    if uniform_share:
        uniform = uniform_share / ops.sum(allowed, axis=-1, keepdims=True)
        log_p = ops.log((1 - uniform_share) * ops.exp(log_p) + uniform) + absent
    return ops.reshape(log_p, logits.shape)


def existing_options(shapes: Shapes) -> Array:
    """Return `[part, option]`, with 1 for each option that exists and 0 for padding."""
    exists: Array = np.arange(max(shapes.options, default=0)) < np.array(shapes.options)[:, None]
    return exists.astype(np.float32)


def by_time(rows: Tensor, length: int) -> Tensor:
    return ops.reshape(rows, (length, rows.shape[0] // length, *rows.shape[1:]))


def as_rows(sequences: Tensor) -> Tensor:
    return ops.reshape(sequences, (math.prod(sequences.shape[:2]), *sequences.shape[2:]))


def _by_part(shapes: Shapes, columns: Tensor) -> Tensor:
    return ops.reshape(columns, (-1, *existing_options(shapes).shape))


def _sample_mask(shapes: Shapes, noisy_logits: Tensor) -> Tensor:
    """Allow the options whose logit, with logistic noise, is positive, and at least one in a part.

    The likeliest mask would never allow an option that is available now and then, by chance.
    """
    scores = _by_part(shapes, noisy_logits) + (existing_options(shapes) - 1) * np.float32(1e9)
    allowed = scores >= ops.minimum(ops.max(scores, axis=-1, keepdims=True), 0.0)
    return ops.reshape(ops.cast(allowed, "float32"), noisy_logits.shape)


def _sample_action(heads: Heads, actor: Tensor, allowed: Tensor, draws: Tensors) -> Tensor:
    """Return one-hot options from Gumbel noise, and then a squashed Gaussian's sample."""
    shapes, sampled = heads.shapes, []
    logits, rest = shapes.split(actor)
    if shapes.options:
        scores = log_probabilities(shapes, logits, allowed, UNIFORM_SHARE) + draws["options"]
        chosen = ops.argmax(_by_part(shapes, scores), axis=-1)
        one_hot = chosen[..., None] == np.arange(max(shapes.options), dtype=np.int32)
        sampled.append(ops.cast(ops.reshape(one_hot, scores.shape), "float32"))
    if shapes.numbers:
        mean, std = heads.before_tanh(ops, rest)
        sampled.append(ops.tanh(mean + std * draws["numbers"]))
    return ops.concatenate(sampled, axis=-1) if len(sampled) > 1 else sampled[0]
