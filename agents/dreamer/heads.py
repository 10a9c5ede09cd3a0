"""The small networks that read a state. Each returns `[row, ...]` of float32."""

import math
from dataclasses import dataclass

from rollyard.agents.dreamer.config import DreamerConfig
from rollyard.agents.dreamer.preprocessing import Shapes
from rollyard.agents.dreamer.rssm import Normal
from rollyard.agents.nn.layers import Layers, Start, Tensor

UNIFORM_SHARE = 0.01
"""Mixed into a discrete policy, so that no option's probability can vanish."""


@dataclass(frozen=True)
class Heads:
    config: DreamerConfig
    shapes: Shapes

    def reward(self, layers: Layers, state: Tensor, owner: str = "model") -> Tensor:
        return self.head(layers, f"{owner}.reward", state, self.config.reward_layers)

    def goes_on(self, layers: Layers, state: Tensor) -> Tensor:
        """The logit of the episode's not having terminated."""
        return self.head(layers, "model.pcont", state, self.config.pcont_layers, start="glorot")

    def value(self, layers: Layers, state: Tensor) -> Tensor:
        """In units of `value_scale`."""
        return self.head(layers, "value.head", state, self.config.value_layers)

    def actor(self, layers: Layers, state: Tensor) -> Tensor:
        """Logits, or what `before_tanh` reads."""
        size = self.shapes.action * (1 if self.shapes.options else 2)
        return self.head(layers, "actor.head", state, self.config.actor_layers, size)

    def before_tanh(self, layers: Layers, actor: Tensor) -> Normal:
        """A continuous action is the tanh of a sample of this."""
        ops, first = layers.ops, self.config.action_init_std
        mean, spread = ops.split(actor, 2, axis=-1)
        if first is None:
            std = 0.1 + 0.9 * ops.sigmoid(spread + 2)
        else:
            std = ops.softplus(spread + (first + math.log(-math.expm1(-first)))) + 1e-4
        return Normal(5 * ops.tanh(mean / 5), std)

    def head(
        self,
        layers: Layers,
        name: str,
        x: Tensor,
        depth: int,
        size: int = 1,
        start: Start = "zeros",
    ) -> Tensor:
        x = layers.hidden(name, x, depth, self.config.num_units, self.config.dense_act)
        return layers.widen(layers.dense(f"{name}.out", x, size, start))
