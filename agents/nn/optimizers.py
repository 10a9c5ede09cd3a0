"""Adam as a pure function of a flat vector, and an optimiser for several groups of weights.

Keras's optimisers cannot be called without state on TensorFlow. They also update tensor by
tensor, which for small networks takes longer than the gradient does.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import keras
import numpy as np
from keras import ops

from rollyard.agents.nn import backend
from rollyard.agents.nn.layers import Shape, Tensor, Tensors, WeightLayout
from rollyard.core.protocols import Arrays

Extra = TypeVar("Extra")
_BETA1, _BETA2 = 0.9, 0.999
_FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE = 2.0**15, 2000
_MANY_WEIGHTS = 200_000  # too many for a CPU's cache, so Adam's dozen passes are fused into one


class Moments(NamedTuple):
    """Adam's state."""

    steps: Tensor
    first: Tensor
    second: Tensor


def initial_moments(size: int) -> Moments:
    return Moments(np.zeros((), np.int32), np.zeros(size, np.float32), np.zeros(size, np.float32))


def adam(
    parameters: Tensor, gradient: Tensor, old: Moments, rate: Tensor, epsilon: float, ops: Any = ops
) -> tuple[Tensor, Moments]:
    """Take one step of Adam (Kingma and Ba, 2015)."""
    new = Moments(
        steps=old.steps + 1,
        first=_BETA1 * old.first + (1 - _BETA1) * gradient,
        second=_BETA2 * old.second + (1 - _BETA2) * ops.square(gradient),
    )
    steps = ops.cast(new.steps, "float32")
    # Written to multiply the long vectors by scalars, which is cheaper than dividing them.
    step_size = rate / (1 - _BETA1**steps)
    root = ops.sqrt(new.second) * ops.rsqrt(1 - _BETA2**steps)
    return parameters - step_size * new.first / (root + epsilon), new


def set_untrained(
    layout: WeightLayout, parameters: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the parameters with the untrained ones set, and the gradient of the others."""
    if layout.untrained is None:
        return parameters, gradient
    change = ops.where(layout.untrained, gradient, 0.0)
    return parameters - change, gradient - change


def clip_by_norm(gradient: Tensor, max_norm: float) -> tuple[Tensor, Tensor]:
    """Return the clipped gradient, and its norm before clipping."""
    norm = ops.sqrt(ops.sum(ops.square(gradient)))
    return gradient * ops.minimum(1.0, max_norm / (norm + 1e-6)), norm


class ParameterGroup(NamedTuple):
    """The weights that share a learning rate, as a flat vector, with their optimiser's state."""

    vector: Tensor
    moments: Moments
    loss_scale: Tensor
    """Keeps small gradients from vanishing in float16. Other types ignore it."""


Groups: TypeAlias = dict[str, ParameterGroup]


class GroupedAdam:
    """Adam with clipping, weight decay and mixed precision, as pure functions of `Groups`.

    A weight's group is the part of its name before the first dot. `rates` is keyed by group.
    """

    def __init__(
        self,
        shapes: Mapping[str, Shape],
        rates: Mapping[str, float],
        max_norm: float,
        decay: float,
        dtype: str,
    ) -> None:
        by_group: dict[str, dict[str, Shape]] = {}
        for name in sorted(shapes):
            by_group.setdefault(name.partition(".")[0], {})[name] = shapes[name]
        self.layouts = {group: WeightLayout(named) for group, named in by_group.items()}
        self._rates, self._max_norm, self._decay, self.dtype = rates, max_norm, decay, dtype

    def initial_groups(self, weights: Arrays) -> Groups:
        scale = np.array(_FIRST_LOSS_SCALE, np.float32)
        return {
            group: ParameterGroup(layout.flatten(weights), initial_moments(layout.size), scale)
            for group, layout in self.layouts.items()
        }

    def weights(self, groups: Groups) -> Arrays:
        """Return the groups' weights by name, on the host."""
        weights: Arrays = {}
        for name, group in groups.items():
            weights |= self.layouts[name].unflatten(np.asarray(group.vector))
        return weights

    def tensors(self, vectors: Tensors, dtype: str | None = None) -> Tensors:
        """Return the weights in the groups' vectors by name, cast for the layers."""
        tensors: Tensors = {}
        for name, vector in vectors.items():
            tensors |= self.layouts[name].unflatten(ops.cast(vector, dtype or self.dtype), ops=ops)
        return tensors

    def step(
        self,
        groups: Groups,
        loss: Callable[[Tensors], tuple[Tensor, Extra]],
        gains: Mapping[str, float] | None = None,
        dtype: str | None = None,
    ) -> tuple[Groups, Tensors, Extra]:
        """Take one step on a loss of the groups' named weights. `gains` multiply their gradients.

        Returns the new groups, their gradients' norms, and the loss's second result.
        """
        is_scaled = (dtype or self.dtype) == "float16"
        scale = ops.min(ops.stack([g.loss_scale for g in groups.values()])) if is_scaled else 1.0

        def scaled_loss(vectors: Tensors) -> tuple[Tensor, Extra]:
            value, extra = loss(self.tensors(vectors, dtype))
            return value * scale, extra

        gradients, extra = backend.gradient(scaled_loss, {k: g.vector for k, g in groups.items()})
        stepped, norms = {}, {}
        for name, old in groups.items():
            gain = (gains or {}).get(name, 1.0) / scale
            descend = functools.partial(self._descend, name, old, gradients[name], gain)
            new, norm = backend.fused(descend, if_=self.layouts[name].size > _MANY_WEIGHTS)
            if is_scaled:
                new, norm = _skip_overflow(new, old, norm, scale)
            stepped[name], norms[f"{name}_grad_norm"] = new, norm
        return stepped, norms, extra

    def _descend(
        self, name: str, old: ParameterGroup, gradient: Tensor, gain: Tensor
    ) -> tuple[ParameterGroup, Tensor]:
        gradient, norm = clip_by_norm(gradient * gain, self._max_norm)
        vector = old.vector * (1 - self._decay) if self._decay else old.vector
        vector, moments = adam(vector, gradient, old.moments, self._rates[name], 1e-7)
        return ParameterGroup(vector, moments, old.loss_scale), norm


def _skip_overflow(
    new: ParameterGroup, old: ParameterGroup, norm: Tensor, scale: Tensor
) -> tuple[ParameterGroup, Tensor]:
    """Skip a step whose gradient overflowed, and halve the loss scale. Else the scale may grow."""
    fits = ops.isfinite(norm)
    grown = ops.where(new.moments.steps % _STEPS_TO_DOUBLE == 0, 2.0, 1.0) * old.loss_scale
    choices = (
        new._replace(loss_scale=ops.minimum(grown, 2 * scale)),
        old._replace(loss_scale=scale / 2),
    )
    chosen: ParameterGroup = keras.tree.map_structure(lambda a, b: ops.where(fits, a, b), *choices)
    return chosen, ops.where(fits, norm, 0.0)
