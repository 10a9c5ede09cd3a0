"""The RSSM over whole sequences. A batch's arrays are `[time * batch, ...]`, time first."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import keras
from keras import ops

from rollyard.agents.dreamer.rssm import Latent, Normal, Stream, feature, sampled
from rollyard.agents.nn import backend
from rollyard.agents.nn.backend import Tensor
from rollyard.agents.nn.layers import Layers

Batch: TypeAlias = dict[str, Tensor]
SEEDS = 8
"""How many draws an update may make."""


@dataclass
class Noise:
    """Drawn on the device, from `seeds [SEEDS, 2]` that the host has derived."""

    seeds: Tensor
    _used: int = field(default=0)

    def normal(self, *shape: int) -> Tensor:
        return backend.normal(shape, self._next())

    def gumbel(self, *shape: int) -> Tensor:
        return -ops.log(-ops.log(ops.maximum(backend.uniform(shape, self._next()), 1e-20)))

    def _next(self) -> Tensor:
        self._used += 1
        return self.seeds[self._used - 1]


class Observed(NamedTuple):
    embedding: Tensor
    latent: Latent
    state: Tensor
    """The latent's `feature`."""
    posterior: Normal
    prior: Normal


def observe(
    layers: Layers, stream: Stream, batch: Batch, targets: Batch, noise: Noise, length: int
) -> Observed:
    """Each sequence starts from zeros, and so does each episode inside one."""
    embedding = stream.embed(layers, targets)
    size = embedding.shape[0] // length

    def step(before: tuple[Latent, Normal], given: list[Tensor]) -> tuple[Latent, Normal]:
        embedding, action, follows, noise = given
        deter = stream.advance(layers, Latent(*(part * follows for part in before[0])), action)
        posterior = stream.posterior(layers, deter, embedding)
        return sampled(layers, deter, posterior, noise), posterior

    known = [
        embedding,
        layers.narrow(batch["action"] * batch["follows"]),
        layers.narrow(batch["follows"]),
    ]
    inputs = [*(by_time(x, length) for x in known), noise.normal(length, size, stream.stoch_size)]
    blank = ops.zeros((size, stream.stoch_size))
    zeros = Latent(ops.zeros((size, stream.deter_size), layers.dtype), layers.narrow(blank))
    latent, posterior = keras.tree.map_structure(
        as_rows, backend.scan(step, (zeros, Normal(blank, blank)), inputs)
    )
    # No step needs the prior, so it is found for all of them at once.
    prior = stream.prior(layers, latent.deter)
    return Observed(embedding, latent, feature(layers, latent), posterior, prior)


def by_time(rows: Tensor, length: int) -> Tensor:
    return ops.reshape(rows, (length, -1, *rows.shape[1:]))


def as_rows(sequences: Tensor) -> Tensor:
    return ops.reshape(sequences, (-1, *sequences.shape[2:]))
