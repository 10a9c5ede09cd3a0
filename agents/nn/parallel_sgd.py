"""Updates several networks at once: on the cores of one process, or across MPI ranks.

With ranks, each has an equal part of every minibatch. If several networks fail, the last one's
error is raised.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import keras
import numpy as np
from keras import ops

from rollyard.agents.nn import backend
from rollyard.agents.nn.layers import Tensor
from rollyard.agents.nn.sgd import SGD, Minibatches, SGDState
from rollyard.core.communicator import Communicator

# Weights times rows. Below it, sharing a step saves less time than summing its gradient takes.
_WORK_WORTH_SHARING = 25_000_000

_Strategy: TypeAlias = Callable[[Sequence[Minibatches]], Iterable[SGDState]]


class ParallelSGD:
    """Runs the updates in the fastest of three ways, whose results differ only by rounding."""

    def __init__(
        self, optimizers: Sequence[SGD], communicator: Communicator, batch_size: int
    ) -> None:
        self._optimizers, self._communicator = optimizers, communicator
        work = batch_size * sum(optimizer.parameters.size for optimizer in optimizers)
        has_spare_ranks = communicator.size > len(optimizers) and work >= _WORK_WORTH_SHARING
        convolutional = any(optimizer.convolutional for optimizer in optimizers)
        self._threads = ThreadPoolExecutor(len(optimizers), "sgd")
        self._on_ranks: _Strategy = self._one_network_per_rank
        if convolutional or has_spare_ranks:
            self._on_ranks = _GradientAveraging(optimizers, communicator, convolutional)

    def update(self, data: Sequence[Minibatches]) -> dict[str, float]:
        """Update each network on its own minibatches. Returns the means of all their terms."""
        if self._communicator.size > 1:
            ends = self._on_ranks(data)
        else:
            ends = self._threads.map(operator.call, list(map(SGD.bind, self._optimizers, data)))
        means: dict[str, float] = {}
        for optimizer, end in reversed(list(zip(self._optimizers, ends, strict=True))):
            means = optimizer.commit(end) | means
        return means

    def _one_network_per_rank(self, data: Sequence[Minibatches]) -> list[SGDState]:
        """The ranks gather all their rows, and each network then learns on a rank of its own."""
        communicator, indices = self._communicator, range(len(data))
        parts = list(zip(*communicator.gather(data), strict=True))
        own = {
            i: self._optimizers[i].run(_joined(parts[i]))
            for i in indices[communicator.rank :: communicator.size]
        }
        ends = communicator.gather(own)
        return [ends[i % communicator.size][i] for i in indices]


class _GradientAveraging:
    """Each rank takes the gradients on its own rows. One all-reduce a step covers all networks."""

    def __init__(
        self, optimizers: Sequence[SGD], communicator: Communicator, convolutional: bool
    ) -> None:
        self._optimizers, self._communicator = optimizers, communicator
        # XLA cannot call MPI. So the loop is a plain graph, which calls XLA once for each step.
        self._body = backend.jit(self._step_and_gradient, xla=backend.suits_xla(convolutional))
        self._loop = backend.jit(self._all_steps, xla=False)

    def __call__(self, data: Sequence[Minibatches]) -> list[SGDState]:
        ends = self._loop([optimizer.start() for optimizer in self._optimizers], list(data))
        # Another kind of CPU may round Adam's arithmetic in another way.
        shared: list[SGDState] = self._communicator.broadcast(backend.to_host(ends))
        return shared

    def _all_steps(self, starts: list[SGDState], data: list[Minibatches]) -> list[SGDState]:
        def step(index: Tensor, states: list[SGDState], summed: Tensor) -> tuple[Tensor, ...]:
            states, own = self._body(index, states, data, summed)
            return index + 1, states, backend.on_host(self._communicator.sum, own)

        # The first pass has no gradient to step along, and the last pass's gradient is not used.
        passes, first = data[0].rows.shape[0] + 1, (0, starts, ops.zeros(sum(_sizes(starts))))
        ends: list[SGDState] = ops.while_loop(lambda index, *_: index < passes, step, first)[1]
        return ends

    def _step_and_gradient(
        self, index: Tensor, states: list[SGDState], data: list[Minibatches], summed: Tensor
    ) -> tuple[list[SGDState], Tensor]:
        """Step along the summed gradients, and return this rank's next ones as one vector."""
        cuts = np.cumsum(_sizes(states))[:-1].tolist()
        means = iter(ops.split(summed / self._communicator.size, cuts))
        after: list[SGDState] = []
        own: list[Tensor] = []
        for optimizer, old, minibatches in zip(self._optimizers, states, data, strict=True):
            new = optimizer.step(old, minibatches, next(means), next(means))
            choose = functools.partial(ops.where, (index > 0) & optimizer.may_continue(old))
            after.append(keras.tree.map_structure(choose, new, old))
            own += optimizer.gradient(after[-1], minibatches, index % minibatches.rows.shape[0])
        return after, ops.concatenate(own)


def _sizes(states: list[SGDState]) -> list[int]:
    """Return the lengths of each network's gradient and terms, without the gradient's norm."""
    return [n for state in states for n in (state.parameters.shape[0], state.terms.shape[0] - 1)]


def _joined(parts: Sequence[Minibatches]) -> Minibatches:
    """Join the ranks' parts of the same minibatches."""
    length = len(keras.tree.flatten(parts[0].batch)[0])
    return Minibatches(
        keras.tree.map_structure(lambda *x: np.concatenate(x), *(part.batch for part in parts)),
        np.hstack([part.rows + rank * length for rank, part in enumerate(parts)]),
        {name: np.hstack([part.columns[name] for part in parts]) for name in parts[0].columns},
        parts[0].scalars,
    )
