"""Weights in groups, each one flat vector with an Adam of its own. All of it is pure."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import keras
import numpy as np
from keras import ops

from rollyard.agents.nn import backend
from rollyard.agents.nn.adam import Moments, adam, clip_by_norm, initial_moments
from rollyard.agents.nn.backend import Tensor
from rollyard.core.protocols import Array, Arrays

Extra = TypeVar("Extra")
_EPSILON = 1e-7
_FIRST_SCALE, _STEPS_TO_DOUBLE = 2.0**15, 2000


class ParameterGroup(NamedTuple):
    vector: Tensor
    moments: Moments
    loss_scale: Tensor
    """Only float16 needs it: it keeps small gradients from vanishing."""


Groups: TypeAlias = dict[str, ParameterGroup]


@dataclass(frozen=True)
class Optimizers:
    shapes: Mapping[str, Mapping[str, tuple[int, ...]]]
    """By group, which is the first word of a weight's name, and by name."""
    rates: Mapping[str, float]
    max_norm: float
    decay: float
    dtype: str

    def start(self, weights: Arrays) -> Groups:
        vectors = {
            group: np.concatenate([weights[name].ravel() for name in shapes])
            for group, shapes in self.shapes.items()
        }
        scale = np.array(_FIRST_SCALE, np.float32)
        return {k: ParameterGroup(v, initial_moments(v.size), scale) for k, v in vectors.items()}

    def arrays(self, vectors: Mapping[str, Array]) -> Arrays:
        return self._named(vectors, np)

    def tensors(self, vectors: Mapping[str, Tensor], dtype: str | None = None) -> dict[str, Tensor]:
        return self._named({k: ops.cast(v, dtype or self.dtype) for k, v in vectors.items()}, ops)

    def descend(
        self,
        groups: Groups,
        loss: Callable[[dict[str, Tensor]], tuple[Tensor, Extra]],
        gains: Mapping[str, float] | None = None,
        dtype: str | None = None,
    ) -> tuple[Groups, dict[str, Tensor], Extra]:
        """One step of each group on a loss of their named weights; with the gradients' norms."""
        is_scaled = (dtype or self.dtype) == "float16"
        scale = ops.min(ops.stack([g.loss_scale for g in groups.values()])) if is_scaled else 1.0

        def scaled_loss(vectors: dict[str, Tensor]) -> tuple[Tensor, Extra]:
            value, extra = loss(self.tensors(vectors, dtype))
            return value * scale, extra

        gradients, extra = backend.gradient(scaled_loss, {k: g.vector for k, g in groups.items()})
        stepped, norms = {}, {}
        for name, old in groups.items():
            gain = (gains or {}).get(name, 1.0) / scale
            gradient, norm = clip_by_norm(gradients[name] * gain, self.max_norm)
            vector = old.vector * (1 - self.decay) if self.decay else old.vector
            new = ParameterGroup(
                *adam(vector, gradient, old.moments, self.rates[name], _EPSILON), old.loss_scale
            )
            if is_scaled:
                new, norm = _unless_overflown(new, old, norm, scale)
            stepped[name], norms[f"{name}_grad_norm"] = new, norm
        return stepped, norms, extra

    def _named(self, vectors: Mapping[str, Any], library: Any) -> dict[str, Any]:
        named = {}
        for group, vector in vectors.items():
            shapes = self.shapes[group]
            cuts = np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1].tolist()
            pieces = library.split(vector, cuts) if cuts else [vector]
            for (name, shape), piece in zip(shapes.items(), pieces, strict=True):
                named[name] = library.reshape(piece, shape) if len(shape) > 1 else piece
        return named


def grouped_shapes(weights: Mapping[str, tuple[int, ...]]) -> dict[str, dict[str, tuple[int, ...]]]:
    shapes: dict[str, dict[str, tuple[int, ...]]] = {}
    for name in sorted(weights):
        shapes.setdefault(name.partition(".")[0], {})[name] = weights[name]
    return shapes


def _unless_overflown(
    new: ParameterGroup, old: ParameterGroup, norm: Tensor, scale: Tensor
) -> tuple[ParameterGroup, Tensor]:
    """A step whose gradient overflowed is skipped, and halves the scale."""
    fits = ops.isfinite(norm)
    grown = ops.where(new.moments.steps % _STEPS_TO_DOUBLE == 0, 2.0, 1.0) * old.loss_scale
    choices = (
        new._replace(loss_scale=ops.minimum(grown, 2 * scale)),
        old._replace(loss_scale=scale / 2),
    )
    chosen: ParameterGroup = keras.tree.map_structure(lambda a, b: ops.where(fits, a, b), *choices)
    return chosen, ops.where(fits, norm, 0.0)
