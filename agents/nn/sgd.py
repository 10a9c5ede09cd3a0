"""Minibatch gradient descent: every step of an update in a single compiled call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from rollyard.agents.nn import backend
from rollyard.agents.nn.adam import Moments, adam, clip_by_norm, initial_moments
from rollyard.agents.nn.backend import Tensor
from rollyard.core.errors import NonFiniteError
from rollyard.core.protocols import Array

Batch: TypeAlias = dict[str, Any]
"""Nested arrays, all `[row, ...]`."""

Loss: TypeAlias = Callable[[Batch, dict[str, Tensor], Tensor], tuple[Tensor, list[Tensor]]]
"""From a minibatch, the schedules' values and the parameters to a loss and terms to report."""


class Minibatches(NamedTuple):
    """The steps of one update."""

    batch: Batch
    rows: Tensor
    """`[step, row]`: each step's minibatch."""
    columns: dict[str, Tensor]
    """`[step, row]`: further entries of the minibatches, whose values depend on the step."""
    schedule: dict[str, Tensor]


class SGDState(NamedTuple):
    """How far an update has come."""

    parameters: Tensor
    moments: Moments
    steps: Tensor
    terms: Tensor
    """Of the last step."""
    total: Tensor


class SGD:
    """One network's parameters and Adam's moments for them."""

    def __init__(
        self,
        name: str,
        parameters: Array,
        loss: Loss,
        terms: Sequence[str],
        *,
        max_norm: float,
        convolutional: bool,
        limit: tuple[str, float] | None = None,
    ) -> None:
        """With a `limit`, an update ends before the first step at which that term is above it."""
        self.parameters = parameters
        self.moments = initial_moments(parameters.size)
        self._name = name
        self._loss = loss
        self._terms = [*terms, f"{name}_gradient_norm"]
        self._max_norm = max_norm
        self._limit = limit
        self._compiled = backend.compiled(self._steps, convolutional=convolutional)

    def run(self, plan: Minibatches) -> SGDState:
        """The whole update, which `finish` keeps."""
        end: SGDState = self._compiled(self.start(), plan)
        return end

    def start(self) -> SGDState:
        zeros = np.zeros(len(self._terms), np.float32)
        return SGDState(self.parameters, self.moments, np.zeros((), np.int32), zeros, zeros)

    def goes_on(self, course: SGDState) -> Tensor:
        # One step after a non-finite term all are, and its source could not be named.
        return ops.isfinite(ops.sum(course.terms)) & self._within_limit(course.terms)

    def slope(self, course: SGDState, plan: Minibatches, index: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient and the loss's terms on one minibatch."""
        rows = backend.take_rows(plan.rows, index)  # a slice would be compiled anew for each index
        minibatch = keras.tree.map_structure(lambda x: backend.take_rows(x, rows), plan.batch)
        minibatch |= {name: backend.take_rows(x, index) for name, x in plan.columns.items()}
        loss = functools.partial(self._loss, minibatch, plan.schedule)
        gradient, terms = backend.gradient(loss, course.parameters)
        return gradient, ops.stack(terms)

    def stepped(
        self, course: SGDState, plan: Minibatches, gradient: Tensor, terms: Tensor
    ) -> SGDState:
        gradient, norm = clip_by_norm(gradient, self._max_norm)
        terms = ops.concatenate([terms, norm[None]])
        old = (course.parameters, course.moments)
        new = adam(course.parameters, gradient, course.moments, plan.schedule["learning_rate"])
        if self._limit:
            choose = functools.partial(ops.where, self._within_limit(terms))
            new = keras.tree.map_structure(choose, new, old)
        return SGDState(*new, course.steps + 1, terms, course.total + terms)

    def finish(self, course: SGDState) -> dict[str, float]:
        """Keep the result. Returns the terms' means."""
        named = [*zip(self._terms, course.terms, strict=True), (self._name, course.parameters)]
        for name, value in named:
            if not np.isfinite(value).all():
                raise NonFiniteError(f"{name} became non-finite")
        taken = {f"{self._name}_gradient_steps": int(course.moments.steps - self.moments.steps)}
        self.parameters, self.moments = course.parameters, course.moments
        return dict(zip(self._terms, (course.total / course.steps).tolist(), strict=True)) | taken

    def _within_limit(self, terms: Tensor) -> Tensor:
        return terms[self._terms.index(self._limit[0])] <= self._limit[1] if self._limit else True

    def _steps(self, start: SGDState, plan: Minibatches) -> SGDState:
        def goes_on(course: SGDState) -> Tensor:
            return (course.steps < plan.rows.shape[0]) & self.goes_on(course)

        def step(course: SGDState) -> list[SGDState]:
            return [self.stepped(course, plan, *self.slope(course, plan, course.steps))]

        end: SGDState = ops.while_loop(goes_on, step, [start])[0]
        return end
