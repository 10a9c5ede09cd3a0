"""Minibatch gradient descent: every step of an update in a single compiled call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops

from rollyard.agents import backend
from rollyard.agents.adam import Moments, adam, clip_by_norm, initial_moments
from rollyard.agents.backend import Tensor
from rollyard.core.errors import NonFiniteError
from rollyard.core.protocols import Array

Batch: TypeAlias = dict[str, Any]
"""Nested arrays, all `[row, ...]`."""

Loss: TypeAlias = Callable[[Batch, dict[str, Tensor], Tensor], tuple[Tensor, list[Tensor]]]
"""From a minibatch, the schedules' values and the parameters to a loss and terms to report."""


class Descent:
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

    def update(
        self, batch: Batch, minibatches: Array, schedule: dict[str, float]
    ) -> dict[str, float]:
        """Take a step for each row of indices in `minibatches`. Returns the terms' means."""
        values = {name: np.array(value, np.float32) for name, value in schedule.items()}
        state = (self.parameters, self.moments)
        (parameters, moments), last, mean = self._compiled(state, batch, minibatches, values)
        for name, value in [*zip(self._terms, last, strict=True), (self._name, parameters)]:
            if not np.isfinite(value).all():
                raise NonFiniteError(f"{name} became non-finite")
        taken = {f"{self._name}_gradient_steps": int(moments.steps - self.moments.steps)}
        self.parameters, self.moments = parameters, moments
        return dict(zip(self._terms, mean.tolist(), strict=True)) | taken

    def _steps(
        self, state: Any, batch: Batch, minibatches: Tensor, schedule: dict[str, Tensor]
    ) -> tuple[tuple[Tensor, Moments], Tensor, Tensor]:
        def within_limit(terms: Tensor) -> Tensor:
            return (
                terms[self._terms.index(self._limit[0])] <= self._limit[1] if self._limit else True
            )

        def goes_on(index: Tensor, _state: Any, terms: Tensor, _total: Tensor) -> Tensor:
            # One step after a non-finite term all are, and its source could not be named.
            finite = ops.isfinite(ops.sum(terms))
            return (index < minibatches.shape[0]) & finite & within_limit(terms)

        def step(index: Tensor, old: tuple[Tensor, Moments], _terms: Tensor, total: Tensor) -> Any:
            parameters, moments = old
            rows = minibatches[index]
            minibatch = keras.tree.map_structure(lambda x: backend.take_rows(x, rows), batch)
            loss = functools.partial(self._loss, minibatch, schedule)
            gradient, measured = backend.gradient(loss, parameters)
            gradient, norm = clip_by_norm(gradient, self._max_norm)
            terms = ops.stack([*measured, norm])
            new = adam(parameters, gradient, moments, schedule["learning_rate"])
            if self._limit:
                choose = functools.partial(ops.where, within_limit(terms))
                new = keras.tree.map_structure(choose, new, old)
            return index + 1, new, terms, total + terms

        zeros = ops.zeros(len(self._terms))
        count, state, last, total = ops.while_loop(goes_on, step, (0, state, zeros, zeros))
        return state, last, total / ops.cast(count, "float32")
