"""Encoders and decoders, for the vector and for each image."""

import math
from dataclasses import dataclass

from rollyard.agents.dreamer.config import DreamerConfig
from rollyard.agents.dreamer.preprocessing import Shapes
from rollyard.agents.nn.layers import Layers, Tensor
from rollyard.envs.observations import Image

# For square images of the papers' sizes: the encoder's kernel, the decoder's, and the last side.
_PAPERS = {32: (3, (3, 3, 3, 4), 1), 64: (4, (5, 5, 6, 6), 2), 84: (4, (7, 6, 6, 6), 3)}


@dataclass(frozen=True)
class Encoders:
    config: DreamerConfig
    shapes: Shapes
    depth: int

    def targets(self, layers: Layers, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """`[row, ..., channel]` of float32. Images span -0.5 to 0.5; the vector is one channel."""
        targets = {"vector": inputs["vector"][..., None]} if self.shapes.vector else {}
        for key, image in self._images.items():
            pixels = layers.ops.cast(inputs[key], "float32")
            targets[key] = (pixels - image.low) / (image.high - image.low) - 0.5
        return targets

    def encode(self, layers: Layers, name: str, targets: dict[str, Tensor]) -> Tensor:
        parts = [
            self._encode_image(layers, f"{name}.{key}", layers.narrow(targets[key]), image)
            for key, image in self._images.items()
        ]
        if self.shapes.vector:
            parts.append(self._hidden(layers, name, layers.narrow(targets["vector"][..., 0])))
        return layers.ops.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]

    def decode(self, layers: Layers, name: str, state: Tensor, times: int = 1) -> dict[str, Tensor]:
        """Shaped like the targets, with `times` as many channels."""
        decoded = {
            key: self._decode_image(layers, f"{name}.{key}", state, image, times)
            for key, image in self._images.items()
        }
        if size := self.shapes.vector:
            flat = layers.dense(
                f"{name}.vector.out", self._hidden(layers, name, state), size * times
            )
            decoded["vector"] = layers.ops.reshape(flat, (-1, size, times))
        return decoded

    @property
    def _images(self) -> dict[str, Image]:
        return {f"image_{index}": image for index, image in enumerate(self.shapes.images)}

    def _hidden(self, layers: Layers, name: str, x: Tensor) -> Tensor:
        c = self.config
        return layers.hidden(f"{name}.vector", x, c.vector_layers, c.num_units, c.dense_act)

    def _encode_image(self, layers: Layers, name: str, x: Tensor, image: Image) -> Tensor:
        papers = _papers(image)
        size, padding, count = (papers[0], "valid", 4) if papers else (4, "same", _halvings(image))
        for index in range(count):
            x = layers.shrink(f"{name}.{index}", x, self.depth << index, size, padding)
            x = layers.activate(x, self.config.cnn_act)
        return layers.ops.reshape(x, (-1, math.prod(x.shape[1:])))

    def _decode_image(
        self, layers: Layers, name: str, state: Tensor, image: Image, times: int
    ) -> Tensor:
        height, width, channels = image.shape
        sizes: tuple[int, ...]
        if papers := _papers(image):
            sizes, padding, start = papers[1], "valid", (1, 1, 8 * self.depth * papers[2] ** 2)
        else:
            count = _halvings(image)
            sizes, padding = (4,) * count, "same"
            start = (-(-height >> count), -(-width >> count), self.depth << (count - 1))
        x = layers.ops.reshape(layers.dense(f"{name}.in", state, math.prod(start)), (-1, *start))
        for index, size in enumerate(sizes[:-1]):
            x = layers.grow(
                f"{name}.{index}", x, self.depth << (len(sizes) - 2 - index), size, padding
            )
            x = layers.activate(x, self.config.cnn_act)
        x = layers.grow(f"{name}.out", x, channels * times, sizes[-1], padding)
        return x if tuple(x.shape[1:3]) == (height, width) else x[:, :height, :width]


def _papers(image: Image) -> tuple[int, tuple[int, ...], int] | None:
    return _PAPERS.get(image.shape[0]) if image.shape[0] == image.shape[1] else None


def _halvings(image: Image) -> int:
    """Until about four pixels a side are left."""
    return min(5, max(1, round(math.log2(max(image.shape[:2]) / 4))))
