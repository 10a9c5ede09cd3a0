"""The world models' networks: encoders and decoders, one step of the RSSM, and the heads.

All but the image decoders also run in NumPy and in ONNX. Arrays are `[row, ...]`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollyard.agents.dreamer.config import DreamerConfig, TIAConfig
from rollyard.agents.dreamer.preprocessing import Shapes
from rollyard.agents.nn.layers import Initializer, Layers, Tensor, Tensors
from rollyard.envs.observations import Image

UNIFORM_SHARE = 0.01
"""The uniform distribution's share in a discrete policy, so that no probability can vanish."""
_LEAST_STD = 0.1
# For square images of the papers' sizes: the encoder's kernel, the decoder's, and the last side.
_PAPERS = {32: (3, (3, 3, 3, 4), 1), 64: (4, (5, 5, 6, 6), 2), 84: (4, (7, 6, 6, 6), 3)}


class Normal(NamedTuple):
    """A diagonal Gaussian, `[row, size]` of float32."""

    mean: Tensor
    std: Tensor


class Latent(NamedTuple):
    """The RSSM's state: its deterministic part and its sampled part."""

    deter: Tensor
    stoch: Tensor


@dataclass(frozen=True)
class Encoders:
    """An encoder and a decoder for the vector, and for each image."""

    config: DreamerConfig
    shapes: Shapes
    depth: int

    def targets(self, layers: Layers, inputs: Tensors) -> Tensors:
        """Return the inputs as `[row, ..., channel]` of float32, with images from -0.5 to 0.5."""
        targets = {"vector": inputs["vector"][..., None]} if self.shapes.vector else {}
        for key, image in self.shapes.named_images.items():
            pixels = layers.ops.cast(inputs[key], "float32")
            targets[key] = (pixels - image.low) / (image.high - image.low) - 0.5
        return targets

    def cropped(self, targets: Tensors) -> Tensors:
        """Drop the columns that no embedding depends on. They make widths odd, which is slower."""
        cropped = dict(targets)
        for key, image in self.shapes.named_images.items():
            if papers := _papers_sizes(image):
                size, _, width = papers
                for _layer in range(4):
                    width = 2 * (width - 1) + size
                cropped[key] = targets[key][:, :, :width]
        return cropped

    def encode(self, layers: Layers, name: str, targets: Tensors) -> Tensor:
        parts = [
            self._encode_image(layers, f"{name}.{key}", layers.to_dtype(targets[key]), image)
            for key, image in self.shapes.named_images.items()
        ]
        if self.shapes.vector:
            parts.append(self._mlp(layers, name, layers.to_dtype(targets["vector"][..., 0])))
        return layers.ops.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]

    def decode(self, layers: Layers, name: str, state: Tensor, times: int = 1) -> Tensors:
        """Return tensors shaped like the targets, with `times` as many channels."""
        decoded = {
            key: self._decode_image(layers, f"{name}.{key}", state, image, times)
            for key, image in self.shapes.named_images.items()
        }
        if size := self.shapes.vector:
            flat = layers.dense(f"{name}.vector.out", self._mlp(layers, name, state), size * times)
            decoded["vector"] = layers.ops.reshape(flat, (-1, size, times))
        return decoded

    def _mlp(self, layers: Layers, name: str, x: Tensor) -> Tensor:
        c = self.config
        return layers.mlp(f"{name}.vector", x, [c.num_units] * c.vector_layers, c.dense_act)

    def _encode_image(self, layers: Layers, name: str, x: Tensor, image: Image) -> Tensor:
        papers = _papers_sizes(image)
        size, padding, count = (papers[0], "valid", 4) if papers else (4, "same", _halvings(image))
        for index in range(count):
            x = layers.conv(f"{name}.{index}", x, self.depth << index, size, 2, padding)
            x = layers.activate(x, self.config.cnn_act)
        return layers.ops.reshape(x, (-1, math.prod(x.shape[1:])))

    def _decode_image(
        self, layers: Layers, name: str, state: Tensor, image: Image, times: int
    ) -> Tensor:
        height, width, channels = image.shape
        sizes: tuple[int, ...]
        if papers := _papers_sizes(image):
            sizes, padding, start = papers[1], "valid", (1, 1, 8 * self.depth * papers[2] ** 2)
        else:
            count = _halvings(image)
            sizes, padding = (4,) * count, "same"
            start = (-(-height >> count), -(-width >> count), self.depth << (count - 1))
        x = layers.ops.reshape(layers.dense(f"{name}.in", state, math.prod(start)), (-1, *start))
        for index, size in enumerate(sizes[:-1]):
            depth = self.depth << (len(sizes) - 2 - index)
            x = layers.conv_transpose(f"{name}.{index}", x, depth, size, padding)
            x = layers.activate(x, self.config.cnn_act)
        x = layers.conv_transpose(f"{name}.out", x, channels * times, sizes[-1], padding)
        return x if tuple(x.shape[1:3]) == (height, width) else x[:, :height, :width]


@dataclass(frozen=True)
class RSSM:
    """A recurrent state-space model with its encoder. `name` is also its optimiser's group."""

    name: str
    encoders: Encoders
    deter_size: int
    stoch_size: int

    def embed(self, layers: Layers, targets: Tensors) -> Tensor:
        return self.encoders.encode(layers, f"{self.name}.encoder", targets)

    def advance(self, layers: Layers, before: Latent, action: Tensor) -> Tensor:
        """Return the next deterministic state."""
        x = self._mlp(layers, "in", layers.ops.concatenate([before.stoch, action], axis=-1))
        return layers.gru(f"{self.name}.rssm.gru", x, before.deter)

    def prior(self, layers: Layers, deter: Tensor) -> Normal:
        return self._normal(layers, "prior", deter)

    def posterior(self, layers: Layers, deter: Tensor, embedding: Tensor) -> Normal:
        both = layers.ops.concatenate([deter, embedding], axis=-1)
        return self._normal(layers, "posterior", both)

    def _mlp(self, layers: Layers, part: str, x: Tensor) -> Tensor:
        activation = self.encoders.config.dense_act
        return layers.mlp(f"{self.name}.rssm.{part}", x, [self.deter_size], activation)

    def _normal(self, layers: Layers, part: str, x: Tensor) -> Normal:
        x = self._mlp(layers, part, x)
        both = layers.dense(f"{self.name}.rssm.{part}.out", x, 2 * self.stoch_size)
        mean, raw_std = layers.ops.split(layers.to_float32(both), 2, axis=-1)
        return Normal(mean, layers.ops.softplus(raw_std) + _LEAST_STD)


@dataclass(frozen=True)
class Heads:
    """The MLPs that read a state's `feature`. Each returns `[row, output]` of float32."""

    config: DreamerConfig
    shapes: Shapes

    def reward(self, layers: Layers, state: Tensor, group: str = "model") -> Tensor:
        return self.head(layers, f"{group}.reward", state, self.config.reward_layers)

    def continues(self, layers: Layers, state: Tensor) -> Tensor:
        """Return the logit of the probability that the episode has not terminated."""
        return self.head(layers, "model.pcont", state, self.config.pcont_layers, 1, "glorot")

    def mask(self, layers: Layers, state: Tensor) -> Tensor:
        """Return `[row, part * option]`: the logit of the probability that an option is allowed."""
        depth, size = self.config.pcont_layers, self.shapes.one_hot
        return self.head(layers, "model.mask", state, depth, size, "glorot")

    def value(self, layers: Layers, state: Tensor) -> Tensor:
        """Return the value, in units of `value_scale`."""
        return self.head(layers, "value.head", state, self.config.value_layers)

    def actor(self, layers: Layers, state: Tensor) -> Tensor:
        """Return the logits, and then the input of `before_tanh`. `Shapes.split` parts them."""
        size = self.shapes.one_hot + 2 * self.shapes.numbers
        return self.head(layers, "actor.head", state, self.config.actor_layers, size)

    def before_tanh(self, ops: Any, actor: Tensor) -> Normal:
        """Return the Gaussian whose samples, squashed by tanh, are the continuous actions."""
        mean, raw_std = ops.split(actor, 2, axis=-1)
        if (first := self.config.action_init_std) is None:
            std = 0.1 + 0.9 * ops.sigmoid(raw_std + 2)
        else:
            std = ops.softplus(raw_std + (first + math.log(-math.expm1(-first)))) + 1e-4
        return Normal(5 * ops.tanh(mean / 5), std)

    def head(
        self,
        layers: Layers,
        name: str,
        x: Tensor,
        depth: int,
        size: int = 1,
        initializer: Initializer = "zeros",
    ) -> Tensor:
        x = layers.mlp(name, x, [self.config.num_units] * depth, self.config.dense_act)
        return layers.to_float32(layers.dense(f"{name}.out", x, size, initializer=initializer))


def task_rssm(config: DreamerConfig, shapes: Shapes) -> RSSM:
    encoders = Encoders(config, shapes, config.cnn_depth)
    return RSSM("model", encoders, config.deter_size, config.stoch_size)


def distractor_rssm(config: TIAConfig, shapes: Shapes) -> RSSM:
    encoders = Encoders(config, shapes, config.disen_cnn_depth or config.cnn_depth)
    deter_size = config.disen_deter_size or config.deter_size
    return RSSM("disen", encoders, deter_size, config.disen_stoch_size or config.stoch_size)


def sample_latent(layers: Layers, deter: Tensor, normal: Normal, noise: Tensor) -> Latent:
    return Latent(deter, layers.to_dtype(normal.mean + normal.std * noise))


def feature(layers: Layers, latent: Latent) -> Tensor:
    """Return a state as the vector that heads and decoders read."""
    return layers.ops.concatenate([latent.stoch, latent.deter], axis=-1)


def _papers_sizes(image: Image) -> tuple[int, tuple[int, ...], int] | None:
    return _PAPERS.get(image.shape[0]) if image.shape[0] == image.shape[1] else None


def _halvings(image: Image) -> int:
    """Return how many convolutions of stride two leave about four pixels a side."""
    return min(5, max(1, round(math.log2(max(image.shape[:2]) / 4))))
