"""SAC's actor and critics, and the encoder that they share."""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np

from rollyard.agents.nn.batch_norm import batch_norm
from rollyard.agents.nn.encoders import encode
from rollyard.agents.nn.layers import Layers, Shape, Tensor, Tensors
from rollyard.agents.nn.network import Network
from rollyard.agents.nn.user_encoder import UserEncoder
from rollyard.agents.off_policy.scaling import LARGEST_RETURN, Inputs
from rollyard.agents.sac.config import SACConfig
from rollyard.envs.observations import Image

ATOMS = 101
"""The number of values to which a categorical critic gives a probability."""
SUPPORT = np.linspace(-LARGEST_RETURN, LARGEST_RETURN, ATOMS, dtype=np.float32)
"""The value of each of those atoms."""
_LOG_STD_RANGE = (-20.0, 2.0)


@dataclass(frozen=True)
class SACNetworks:
    """The forward passes, with all that determines their shapes.

    Given `statistics`, batch normalisation uses those of the rows, and enters them there.
    """

    input_shapes: tuple[tuple[str, Shape], ...]
    images: tuple[Image, ...]
    encoder: UserEncoder | None
    action_size: int
    actor_widths: tuple[int, ...]
    critic_widths: tuple[int, ...]
    activation: str
    has_batch_norm: bool
    is_categorical: bool

    @classmethod
    def of(cls, config: SACConfig, inputs: Inputs) -> Self:
        features = inputs.features
        return cls(
            tuple(features.shapes.items()),
            features.images,
            inputs.encoder,
            features.spaces.actions.width,
            config.net_arch,
            config.net_arch if config.critic_net_arch is None else config.critic_net_arch,
            config.activation,
            config.batch_norm,
            config.categorical_critic,
        )

    def features(self, layers: Layers, inputs: Tensors) -> Tensor:
        return encode(layers, "encoder", inputs, self.images, self.encoder)

    def actor(
        self, layers: Layers, features: Tensor, statistics: Tensors | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the mean and log standard deviation before the tanh, each `[row, entry]`."""
        x = self._hidden(layers, "actor", features, self.actor_widths, statistics)
        head = layers.dense("actor.out", x, 2 * self.action_size)
        mean, log_std = layers.ops.split(head, 2, axis=-1)
        return mean, layers.ops.clip(log_std, *_LOG_STD_RANGE)

    def critics(
        self,
        layers: Layers,
        features: Tensor,
        action: Tensor,
        statistics: Tensors | None = None,
        rows: slice = slice(None),
    ) -> Tensor:
        """Return `[critic, row, output]` for these `rows`: one value, or the logits of the atoms.

        The weights have a first axis for the critics. With batch normalisation, a layer of all
        critics is fastest as one product. Without, XLA runs the critics faster apart.
        """
        ops, inputs = layers.ops, (features, action, statistics, rows)
        if self.has_batch_norm:
            return self.critic(layers, *inputs)
        names = [name for name in layers.weights if name.startswith("critic")]
        apart = zip(*(ops.unstack(layers.weights[name]) for name in names), strict=True)
        each = [layers.replacing(dict(zip(names, weights, strict=True))) for weights in apart]
        return ops.stack([self.critic(one, *inputs) for one in each])

    def critic(
        self,
        layers: Layers,
        features: Tensor,
        action: Tensor,
        statistics: Tensors | None = None,
        rows: slice = slice(None),
    ) -> Tensor:
        x = layers.ops.concatenate([features, action], axis=-1)
        x = self._hidden(layers, "critic", x, self.critic_widths, statistics)[..., rows, :]
        return layers.dense("critic.out", x, ATOMS if self.is_categorical else 1)

    def _hidden(
        self, layers: Layers, name: str, x: Tensor, widths: Shape, statistics: Tensors | None
    ) -> Tensor:
        if not self.has_batch_norm:
            return layers.mlp(name, x, widths, self.activation)
        x = batch_norm(layers, f"{name}.input", x, statistics)
        for index, width in enumerate(widths):
            x = x @ layers.weight(f"{name}.{index}.kernel", (x.shape[-1], width), "glorot")
            x = batch_norm(layers, f"{name}.{index}", x, statistics)
            x = layers.activate(x, self.activation)
        return x


@functools.cache
def actor_network(model: SACNetworks) -> Network:
    """The encoder and the actor. It holds no weights, so one serves every policy of its shape."""

    def forward(layers: Layers, inputs: Tensors) -> tuple[Tensor, Tensor]:
        return model.actor(layers, model.features(layers, inputs))

    return Network(forward, dict(model.input_shapes))


def critic_network(model: SACNetworks) -> Network:
    """The encoder and a single critic."""

    def forward(layers: Layers, inputs: Tensors) -> Tensor:
        return model.critic(layers, model.features(layers, inputs), inputs["action"])

    return Network(forward, dict(model.input_shapes) | {"action": (model.action_size,)})
