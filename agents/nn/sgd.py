"""Minibatch gradient descent, with every step of an update in a single compiled call."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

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
from rollyard.agents.nn.user_encoder import training_loss
from rollyard.core.errors import NonFiniteError
from rollyard.core.protocols import Arrays, State

Batch: TypeAlias = dict[str, Any]
"""Nested arrays, all `[row, ...]`."""

Loss: TypeAlias = Callable[[Layers, Batch], tuple[Tensor, list[Tensor]]]
"""From the network's layers and a minibatch to the loss, and the scalar terms to report."""


class Minibatches(NamedTuple):
    """The data for all the gradient steps of one update."""

    batch: Batch
    rows: Tensor
    """`[step, row]`: the rows of `batch` in each step's minibatch."""
    columns: Tensors
    """`[step, row]`: further entries of the minibatches, whose values depend on the step."""
    scalars: Tensors
    """`learning_rate`, and any other numbers that every minibatch holds for the loss. With
    `steps`, the update ends after so many."""

    def padded(self, capacity: int, most_steps: int) -> "Minibatches":
        """The same update with so many rows and steps, since each shape has to be compiled."""

        def lengthened(array: Tensor, rows: int) -> Tensor:
            return np.resize(array, (rows, *array.shape[1:]))

        return Minibatches(
            keras.tree.map_structure(lambda x: lengthened(x, capacity), self.batch),
            lengthened(self.rows, most_steps),
            {name: lengthened(x, most_steps) for name, x in self.columns.items()},
            self.scalars | {"steps": np.array(len(self.rows), np.int32)},
        )


class SGDState(NamedTuple):
    """The state of an update after some of its steps."""

    parameters: Tensor
    moments: Moments
    steps: Tensor
    terms: Tensor
    """The terms of the last step."""
    total: Tensor
    """The sums of the terms over all steps."""


class SGD:
    """Holds one network's weights, and minimises a loss of them with Adam.

    `terms` names the terms that the loss reports, and `name` starts the names of the optimiser's
    own metrics. Gradients are clipped to `max_norm`. With a `limit` of a term's name and a value,
    an update ends before the first step at which that term is above that value.
    """

    def __init__(
        self,
        name: str,
        layout: WeightLayout,
        weights: Arrays,
        loss: Loss,
        terms: Sequence[str],
        max_norm: float,
        convolutional: bool,
        limit: tuple[str, float] | None,
    ) -> None:
        self.parameters = layout.flatten(weights)
        self.convolutional = convolutional
        self._moments = initial_moments(layout.size)
        self._name, self._layout, self._loss = name, layout, loss
        self._terms = [*terms, f"{name}_gradient_norm"]
        self._max_norm, self._limit = max_norm, limit
        self._compiled = backend.jit(self._all_steps, xla=backend.suits_xla(convolutional))

    def update(self, batch: Batch, learning_rate: float, steps: int = 1) -> dict[str, float]:
        """Take one step on each of `steps` equal parts of the batch. Returns the terms' means."""
        rows = np.arange(len(keras.tree.flatten(batch)[0]), dtype=np.int32).reshape(steps, -1)
        scalars = {"learning_rate": np.array(learning_rate, np.float32)}
        return self.commit(self.run(Minibatches(batch, rows, {}, scalars)))

    def starting_from(self, weights: Arrays) -> Self:
        """Return a new optimiser of the same loss, which shares the compiled update."""
        new = copy.copy(self)
        new.parameters = self._layout.flatten(weights)
        new._moments = initial_moments(self._layout.size)
        return new

    def weights(self) -> Arrays:
        return self._layout.unflatten(self.parameters)

    def state(self) -> State:
        return self._moments._asdict()

    def load(self, weights: Arrays, state: State | None) -> None:
        """Take back what `weights` and `state` returned. A warm start has no state."""
        self.parameters = self._layout.flatten(weights)
        if state is not None:
            self._moments = Moments(**state)

    def layers(self, parameters: Tensor) -> Layers:
        return Layers(self._layout.unflatten(parameters, ops=ops), ops, fused=True)

    # The parts of an update, which `parallel_sgd` arranges in other ways.

    def bind(self, minibatches: Minibatches) -> Callable[[], SGDState]:
        """Return a call of `run` that another thread can make."""
        call = backend.bind(self._compiled, self.start(), minibatches)
        return lambda: backend.to_host(call())

    def run(self, minibatches: Minibatches) -> SGDState:
        """Compute a whole update. Nothing changes until its result is given to `commit`."""
        return self.bind(minibatches)()

    def start(self) -> SGDState:
        zeros = np.zeros(len(self._terms), np.float32)
        return SGDState(self.parameters, self._moments, np.zeros((), np.int32), zeros, zeros)

    def may_continue(self, state: SGDState) -> Tensor:
        # One step after a non-finite term all terms are, and the error could not name the cause.
        return ops.isfinite(ops.sum(state.terms)) & self._is_within_limit(state.terms)

    def gradient(
        self, state: SGDState, minibatches: Minibatches, index: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the gradient and the loss's terms on one minibatch."""
        take = backend.take_rows  # a slice would be compiled anew for each index
        rows = take(minibatches.rows, index)
        minibatch = keras.tree.map_structure(lambda x: take(x, rows), minibatches.batch)
        minibatch |= {name: take(x, index) for name, x in minibatches.columns.items()}
        loss = training_loss(self._loss, self.layers, minibatch | minibatches.scalars)
        gradient, terms = backend.gradient(loss, state.parameters)
        return gradient, ops.stack(terms)

    def step(
        self, state: SGDState, minibatches: Minibatches, gradient: Tensor, terms: Tensor
    ) -> SGDState:
        parameters, gradient = set_untrained(self._layout, state.parameters, gradient)
        gradient, norm = clip_by_norm(gradient, self._max_norm)
        terms = ops.concatenate([terms, norm[None]])
        rate = minibatches.scalars["learning_rate"]
        new = adam(parameters, gradient, state.moments, rate, 1e-5)
        if self._limit:
            choose = functools.partial(ops.where, self._is_within_limit(terms))
            new = keras.tree.map_structure(choose, new, (state.parameters, state.moments))
        return SGDState(*new, state.steps + 1, terms, state.total + terms)

    def commit(self, end: SGDState) -> dict[str, float]:
        """Keep the result of an update, unless it is not finite. Returns the terms' means."""
        terms = zip(self._terms, end.terms, strict=True)
        for name, value in [*terms, (self._name, end.parameters)]:
            if not np.isfinite(value).all():
                raise NonFiniteError(f"{name} became non-finite")
        taken = {f"{self._name}_gradient_steps": int(end.moments.steps - self._moments.steps)}
        self.parameters, self._moments = end.parameters, end.moments
        return dict(zip(self._terms, (end.total / end.steps).tolist(), strict=True)) | taken

    def _is_within_limit(self, terms: Tensor) -> Tensor:
        return terms[self._terms.index(self._limit[0])] <= self._limit[1] if self._limit else True

    def _all_steps(self, start: SGDState, minibatches: Minibatches) -> SGDState:
        steps = minibatches.scalars.get("steps", minibatches.rows.shape[0])

        def is_unfinished(state: SGDState) -> Tensor:
            return (state.steps < steps) & self.may_continue(state)

        def step(state: SGDState) -> list[SGDState]:
            return [self.step(state, minibatches, *self.gradient(state, minibatches, state.steps))]

        end: SGDState = ops.while_loop(is_unfinished, step, [start])[0]
        return end
