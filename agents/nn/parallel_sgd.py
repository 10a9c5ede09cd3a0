"""Several networks' updates at once: on the cores of one process, or across a team of ranks.

In a team, each rank's plan has an equal part of every minibatch. If several networks fail, the
error is the last one's.
"""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import keras
import numpy as np
from keras import ops

from rollyard.agents.nn import backend
from rollyard.agents.nn.backend import Tensor
from rollyard.agents.nn.sgd import SGD, Minibatches, SGDState
from rollyard.core.communicator import Communicator

# Weights times rows. Below it, sharing a step saves less time than summing its gradient takes.
_WORK_WORTH_SHARING = 25_000_000


class ParallelSGD(Protocol):
    def update(self, plans: Sequence[Minibatches]) -> dict[str, float]:
        """One plan for each network. Returns the means of all their terms."""


def parallel_sgd(
    descents: Sequence[SGD], communicator: Communicator, batch_size: int, *, convolutional: bool
) -> ParallelSGD:
    """All three take the same steps, but for rounding."""
    if communicator.size == 1:
        return OnThreads(descents)
    work = batch_size * sum(descent.parameters.size for descent in descents)
    if convolutional or (communicator.size > len(descents) and work >= _WORK_WORTH_SHARING):
        return Averaging(descents, communicator, convolutional=convolutional)
    return Pooling(descents, communicator)


class OnThreads:
    def __init__(self, descents: Sequence[SGD]) -> None:
        self._descents = descents
        self._cores = ThreadPoolExecutor(len(descents), "descent")

    def update(self, plans: Sequence[Minibatches]) -> dict[str, float]:
        return _finish(self._descents, list(self._cores.map(SGD.run, self._descents, plans)))


class Pooling:
    """The ranks pool their rows, and each network then learns on a rank of its own."""

    def __init__(self, descents: Sequence[SGD], communicator: Communicator) -> None:
        self._descents = descents
        self._communicator = communicator

    def update(self, plans: Sequence[Minibatches]) -> dict[str, float]:
        communicator, indices = self._communicator, range(len(plans))
        parts = list(zip(*communicator.gather(plans), strict=True))
        own = {
            i: self._descents[i].run(_pooled(parts[i]))
            for i in indices[communicator.rank :: communicator.size]
        }
        ends = communicator.gather(own)
        return _finish(self._descents, [ends[i % communicator.size][i] for i in indices])


class Averaging:
    """Each rank takes the gradient on its own rows. One sum for each step covers all networks."""

    def __init__(
        self, descents: Sequence[SGD], communicator: Communicator, *, convolutional: bool
    ) -> None:
        self._descents = descents
        self._communicator = communicator
        # XLA cannot call MPI. So the loop is a plain graph, which calls XLA once for each step.
        self._turn = backend.jit(self._step_and_slope, xla=backend.suits_xla(convolutional))
        self._compiled = backend.jit(self._steps, xla=False)

    def update(self, plans: Sequence[Minibatches]) -> dict[str, float]:
        ends = self._compiled([descent.start() for descent in self._descents], list(plans))
        # Another kind of CPU may round Adam's arithmetic in another way.
        return _finish(self._descents, self._communicator.broadcast(backend.to_host(ends)))

    def _steps(self, starts: list[SGDState], plans: list[Minibatches]) -> list[SGDState]:
        def step(index: Tensor, courses: list[SGDState], slopes: Tensor) -> tuple[Tensor, ...]:
            courses, slopes = self._turn(index, courses, plans, slopes)
            return index + 1, courses, backend.on_host(self._communicator.sum, slopes)

        # The first turn has no slope to step along, and the last one's is not used.
        size = sum(start.parameters.shape[0] + start.terms.shape[0] - 1 for start in starts)
        turns, first = plans[0].rows.shape[0] + 1, (0, starts, ops.zeros(size))
        ends: list[SGDState] = ops.while_loop(lambda index, *_: index < turns, step, first)[1]
        return ends

    def _step_and_slope(
        self, index: Tensor, courses: list[SGDState], plans: list[Minibatches], summed: Tensor
    ) -> tuple[list[SGDState], Tensor]:
        sizes = [n for c in courses for n in (c.parameters.shape[0], c.terms.shape[0] - 1)]
        means = iter(ops.split(summed / self._communicator.size, np.cumsum(sizes)[:-1].tolist()))
        after: list[SGDState] = []
        slopes: list[Tensor] = []
        for descent, old, plan in zip(self._descents, courses, plans, strict=True):
            new = descent.stepped(old, plan, next(means), next(means))
            choose = functools.partial(ops.where, (index > 0) & descent.goes_on(old))
            after.append(keras.tree.map_structure(choose, new, old))
            slopes += descent.slope(after[-1], plan, index % plan.rows.shape[0])
        return after, ops.concatenate(slopes)


def _pooled(plans: Sequence[Minibatches]) -> Minibatches:
    length = len(keras.tree.flatten(plans[0].batch)[0])
    return Minibatches(
        keras.tree.map_structure(lambda *x: np.concatenate(x), *(plan.batch for plan in plans)),
        np.hstack([plan.rows + rank * length for rank, plan in enumerate(plans)]),
        {name: np.hstack([plan.columns[name] for plan in plans]) for name in plans[0].columns},
        plans[0].schedule,
    )


def _finish(descents: Sequence[SGD], ends: Sequence[SGDState]) -> dict[str, float]:
    means: dict[str, float] = {}
    for descent, end in reversed(list(zip(descents, ends, strict=True))):
        means = descent.finish(end) | means
    return means
