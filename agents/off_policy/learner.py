"""Several updates in one compiled call, as a pure function of flat vectors of weights."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import keras
import numpy as np
from keras import ops

from rollyard.agents.nn import backend
from rollyard.agents.nn.layers import Layers, Tensor, Tensors, WeightLayout
from rollyard.agents.nn.optimizers import (
    Moments,
    adam,
    clip_by_norm,
    initial_moments,
    set_untrained,
)
from rollyard.agents.nn.sgd import Batch
from rollyard.agents.nn.user_encoder import training_loss
from rollyard.agents.replay.transitions import Transitions
from rollyard.core.protocols import Arrays
from rollyard.envs.spaces import Spaces

Extra = TypeVar("Extra")
CRITIC = "critic"
"""The group of weights that has a target network."""
_ADAM_EPSILON = 1e-8


class OffPolicyState(NamedTuple):
    vectors: Tensors
    """Each group of weights, as a flat vector."""
    moments: dict[str, Moments]
    target: Tensor
    """The vector of the target network."""


class Terms(NamedTuple):
    """For each of a learner's `terms`, its sum over some updates, and how many reported it."""

    sums: Tensor
    counts: Tensor


class OffPolicyLearner(abc.ABC):
    """An agent's updates. It holds no weights, so one serves every trainer of its shape.

    A batch holds `inputs`, `next_inputs`, `reward`, `discount` and the entries of `agent_batch`,
    all `[row, ...]`, and the scalars `learning_rate` and `reward_scale`. For a while after cloning,
    `clone` holds a `Clone.batch`.
    """

    terms: Sequence[str]
    """The names of all that an update may report."""
    acting: Sequence[str]
    """The groups of weights that the policy reads."""

    def __init__(self, layouts: Mapping[str, WeightLayout], convolutional: bool) -> None:
        self.layouts, self.convolutional = layouts, convolutional
        self.update = backend.jit(self._all_updates, xla=backend.suits_xla(convolutional))

    @abc.abstractmethod
    def initial_weights(self, seed: int) -> Arrays: ...

    @abc.abstractmethod
    def agent_batch(
        self, spaces: Spaces, transitions: Transitions, rng: np.random.Generator
    ) -> Arrays:
        """The entries of a batch that are this agent's own: its actions, masks and noise."""

    @abc.abstractmethod
    def one_update(self, state: OffPolicyState, batch: Batch) -> tuple[OffPolicyState, Terms]: ...

    @abc.abstractmethod
    def cloning_update(self, state: OffPolicyState, batch: Batch) -> tuple[OffPolicyState, Tensor]:
        """Take one step of behaviour cloning, and also return its loss.

        The batch holds `inputs`, `learning_rate` and the entries of `sampling.action_batch`.
        """

    def initial_state(self, weights: Arrays) -> OffPolicyState:
        vectors = {group: layout.flatten(weights) for group, layout in self.layouts.items()}
        moments = {group: initial_moments(layout.size) for group, layout in self.layouts.items()}
        return OffPolicyState(vectors, moments, vectors[CRITIC])

    def weights(self, state: OffPolicyState, groups: Iterable[str]) -> Arrays:
        """Return the weights of these groups by name, on the host."""
        weights: Arrays = {}
        for group in groups:
            weights |= self.layouts[group].unflatten(np.asarray(state.vectors[group]))
        return weights

    def layers(self, vectors: Tensors) -> Layers:
        weights: Tensors = {}
        for group, vector in vectors.items():
            weights |= self.layouts[group].unflatten(vector, ops=ops)
        return Layers(weights, ops)

    def step(
        self,
        state: OffPolicyState,
        groups: Sequence[str],
        loss: Callable[[Layers], tuple[Tensor, Extra]],
        rate: Tensor,
        max_norm: float | None = None,
    ) -> tuple[OffPolicyState, Extra]:
        """Take one step of Adam on these groups. Also returns the loss's second result."""
        whole_loss = training_loss(loss, lambda trained: self.layers(state.vectors | trained))
        gradients, extra = backend.gradient(whole_loss, {x: state.vectors[x] for x in groups})
        vectors, moments = dict(state.vectors), dict(state.moments)
        for group, whole in gradients.items():
            vector, gradient = set_untrained(self.layouts[group], vectors[group], whole)
            clipped = clip_by_norm(gradient, max_norm)[0] if max_norm else gradient
            vectors[group], moments[group] = adam(
                vector, clipped, moments[group], rate, _ADAM_EPSILON
            )
        return OffPolicyState(vectors, moments, state.target), extra

    def reported(self, values: Tensors) -> Terms:
        """Return the terms of one update, which has these values and no others."""
        sums = [values[name] if name in values else ops.zeros(()) for name in self.terms]
        counts = np.array([name in values for name in self.terms], np.float32)
        return Terms(ops.stack(sums), ops.convert_to_tensor(counts))

    def _all_updates(
        self, start: OffPolicyState, batches: Batch, target_rates: Tensor, scalars: Tensors
    ) -> tuple[OffPolicyState, Terms]:
        """Make one update on each of `batches [update, row, ...]`.

        Before each, the target network moves towards the critic by that update's rate.
        """

        def update(index: Tensor, state: OffPolicyState, total: Terms) -> tuple[Tensor, ...]:
            batch, rate = keras.tree.map_structure(
                lambda x: backend.take_rows(x, index), (batches, target_rates)
            )
            target = (1 - rate) * state.target + rate * state.vectors[CRITIC]
            state, terms = self.one_update(state._replace(target=target), batch | scalars)
            return index + 1, state, Terms(total.sums + terms.sums, total.counts + terms.counts)

        _, end, total = ops.while_loop(
            lambda index, *_: index < target_rates.shape[0],
            update,
            (ops.zeros((), "int32"), start, self.reported({})),
        )
        return end, total
