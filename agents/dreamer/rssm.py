"""The recurrent state-space model, one step at a time. It runs in NumPy too."""

from dataclasses import dataclass
from typing import NamedTuple

from rollyard.agents.dreamer.config import DreamerConfig, TIAConfig
from rollyard.agents.dreamer.encoders import Encoders
from rollyard.agents.dreamer.preprocessing import Shapes
from rollyard.agents.nn.layers import Layers, Tensor

_LEAST_STD = 0.1


class Normal(NamedTuple):
    """`[row, size]` of float32."""

    mean: Tensor
    std: Tensor


class Latent(NamedTuple):
    deter: Tensor
    stoch: Tensor


@dataclass(frozen=True)
class Stream:
    """An encoder with its RSSM. Its name is also that of the optimiser that trains it."""

    name: str
    encoders: Encoders
    deter_size: int
    stoch_size: int

    def embed(self, layers: Layers, targets: dict[str, Tensor]) -> Tensor:
        return self.encoders.encode(layers, f"{self.name}.encoder", targets)

    def advance(self, layers: Layers, before: Latent, action: Tensor) -> Tensor:
        """The next recurrent state."""
        x = self._hidden(layers, "in", layers.ops.concatenate([before.stoch, action], axis=-1))
        return layers.gru(f"{self.name}.rssm.gru", x, before.deter)

    def prior(self, layers: Layers, deter: Tensor) -> Normal:
        return self._normal(layers, "prior", deter)

    def posterior(self, layers: Layers, deter: Tensor, embedding: Tensor) -> Normal:
        return self._normal(
            layers, "posterior", layers.ops.concatenate([deter, embedding], axis=-1)
        )

    def _hidden(self, layers: Layers, part: str, x: Tensor) -> Tensor:
        activation = self.encoders.config.dense_act
        return layers.hidden(f"{self.name}.rssm.{part}", x, 1, self.deter_size, activation)

    def _normal(self, layers: Layers, part: str, x: Tensor) -> Normal:
        x = self._hidden(layers, part, x)
        both = layers.dense(f"{self.name}.rssm.{part}.out", x, 2 * self.stoch_size)
        mean, spread = layers.ops.split(layers.widen(both), 2, axis=-1)
        return Normal(mean, layers.ops.softplus(spread) + _LEAST_STD)


def task_stream(config: DreamerConfig, shapes: Shapes) -> Stream:
    encoders = Encoders(config, shapes, config.cnn_depth)
    return Stream("model", encoders, config.deter_size, config.stoch_size)


def distractor_stream(config: TIAConfig, shapes: Shapes) -> Stream:
    encoders = Encoders(config, shapes, config.disen_cnn_depth or config.cnn_depth)
    return Stream(
        "disen",
        encoders,
        config.disen_deter_size or config.deter_size,
        config.disen_stoch_size or config.stoch_size,
    )


def sampled(layers: Layers, deter: Tensor, normal: Normal, noise: Tensor) -> Latent:
    return Latent(deter, layers.narrow(normal.mean + normal.std * noise))


def feature(layers: Layers, latent: Latent) -> Tensor:
    """What heads and decoders read."""
    return layers.ops.concatenate([latent.stoch, latent.deter], axis=-1)
