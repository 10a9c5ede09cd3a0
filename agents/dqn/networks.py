"""DQN's network. Each part of an action has a branch, and an action's value is their sum."""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np

from rollyard.agents.dqn.config import DQNConfig
from rollyard.agents.nn.encoders import encode
from rollyard.agents.nn.layers import Layers, Shape, Tensor, Tensors
from rollyard.agents.nn.network import Network
from rollyard.agents.nn.user_encoder import UserEncoder
from rollyard.agents.off_policy.scaling import Inputs
from rollyard.core.protocols import Array
from rollyard.envs.observations import Image


@dataclass(frozen=True)
class QNetwork:
    """The forward passes, with all that determines their shapes."""

    input_shapes: tuple[tuple[str, Shape], ...]
    images: tuple[Image, ...]
    encoder: UserEncoder | None
    sizes: tuple[int, ...]
    """The number of options of each part of an action."""
    widths: tuple[int, ...]
    activation: str
    is_dueling: bool

    @classmethod
    def of(cls, config: DQNConfig, inputs: Inputs) -> Self:
        features = inputs.features
        assert features.spaces.choices
        return cls(
            tuple(features.shapes.items()),
            features.images,
            inputs.encoder,
            tuple(features.spaces.choices.sizes.tolist()),
            config.net_arch,
            config.activation,
            config.dueling,
        )

    @functools.cached_property
    def options(self) -> Array:
        """`[part, option]`: which options exist."""
        return np.arange(max(self.sizes)) < np.array(self.sizes)[:, None]

    def advantages(self, layers: Layers, inputs: Tensors) -> Tensor:
        """Return `[row, part, option]`, which ranks the options as `q_values` does."""
        return self._advantages(layers, self._hidden(layers, inputs))

    def q_values(self, layers: Layers, inputs: Tensors) -> Tensor:
        """Return `[row, part, option]`: what each option adds to an action's value."""
        hidden = self._hidden(layers, inputs)
        advantages = self._advantages(layers, hidden)
        if not self.is_dueling:
            return advantages
        shares = (self.options / np.array(self.sizes)[:, None]).astype(np.float32)
        mean = layers.ops.sum(advantages * shares, axis=-1, keepdims=True)
        value = layers.dense("q.value", hidden, 1)[:, :, None]
        return value / len(self.sizes) + advantages - mean

    def _hidden(self, layers: Layers, inputs: Tensors) -> Tensor:
        x = encode(layers, "q", inputs, self.images, self.encoder)
        return layers.mlp("q", x, self.widths, self.activation)

    def _advantages(self, layers: Layers, hidden: Tensor) -> Tensor:
        flat = layers.dense("q.advantage", hidden, self.options.size)
        return layers.ops.reshape(flat, (-1, *self.options.shape))


@functools.cache
def acting_network(model: QNetwork) -> Network:
    """It holds no weights, so one serves every policy of its shape."""
    return Network(model.advantages, dict(model.input_shapes))
