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
from rollyard.agents.nn.sgd import Course, Descent, Plan
from rollyard.core.communicator import Team

# Weights times rows. Below it, sharing a step saves less time than summing its gradient takes.
_WORK_WORTH_SHARING = 25_000_000


class JointDescent(Protocol):
    def update(self, plans: Sequence[Plan]) -> dict[str, float]:
        """One plan for each network. Returns the means of all their terms."""


def joint_descent(
    descents: Sequence[Descent], team: Team, batch_size: int, *, convolutional: bool
) -> JointDescent:
    """All three take the same steps, but for rounding."""
    if team.size == 1:
        return OnThreads(descents)
    work = batch_size * sum(descent.parameters.size for descent in descents)
    if convolutional or (team.size > len(descents) and work >= _WORK_WORTH_SHARING):
        return Averaging(descents, team, convolutional=convolutional)
    return Pooling(descents, team)


class OnThreads:
    def __init__(self, descents: Sequence[Descent]) -> None:
        self._descents = descents
        self._cores = ThreadPoolExecutor(len(descents), "descent")

    def update(self, plans: Sequence[Plan]) -> dict[str, float]:
        return _finish(self._descents, list(self._cores.map(Descent.run, self._descents, plans)))


class Pooling:
    """The ranks pool their rows, and each network then learns on a rank of its own."""

    def __init__(self, descents: Sequence[Descent], team: Team) -> None:
        self._descents = descents
        self._team = team

    def update(self, plans: Sequence[Plan]) -> dict[str, float]:
        team, indices = self._team, range(len(plans))
        parts = list(zip(*team.gather(plans), strict=True))
        own = {i: self._descents[i].run(_pooled(parts[i])) for i in indices[team.rank :: team.size]}
        ends = team.gather(own)
        return _finish(self._descents, [ends[i % team.size][i] for i in indices])


class Averaging:
    """Each rank takes the gradient on its own rows. One sum for each step covers all networks."""

    def __init__(self, descents: Sequence[Descent], team: Team, *, convolutional: bool) -> None:
        self._descents = descents
        self._team = team
        # XLA cannot call MPI. So the loop is a plain graph, which calls XLA once for each step.
        self._turn = backend.jit(self._step_and_slope, xla=backend.suits_xla(convolutional))
        self._compiled = backend.jit(self._steps, xla=False)

    def update(self, plans: Sequence[Plan]) -> dict[str, float]:
        ends = self._compiled([descent.start() for descent in self._descents], list(plans))
        # Another kind of CPU may round Adam's arithmetic in another way.
        return _finish(self._descents, self._team.broadcast(backend.to_host(ends)))

    def _steps(self, starts: list[Course], plans: list[Plan]) -> list[Course]:
        def step(index: Tensor, courses: list[Course], slopes: Tensor) -> tuple[Tensor, ...]:
            courses, slopes = self._turn(index, courses, plans, slopes)
            return index + 1, courses, backend.on_host(self._team.sum, slopes)

        # The first turn has no slope to step along, and the last one's is not used.
        size = sum(start.parameters.shape[0] + start.terms.shape[0] - 1 for start in starts)
        turns, first = plans[0].rows.shape[0] + 1, (0, starts, ops.zeros(size))
        ends: list[Course] = ops.while_loop(lambda index, *_: index < turns, step, first)[1]
        return ends

    def _step_and_slope(
        self, index: Tensor, courses: list[Course], plans: list[Plan], summed: Tensor
    ) -> tuple[list[Course], Tensor]:
        sizes = [n for c in courses for n in (c.parameters.shape[0], c.terms.shape[0] - 1)]
        means = iter(ops.split(summed / self._team.size, np.cumsum(sizes)[:-1].tolist()))
        after: list[Course] = []
        slopes: list[Tensor] = []
        for descent, old, plan in zip(self._descents, courses, plans, strict=True):
            new = descent.stepped(old, plan, next(means), next(means))
            choose = functools.partial(ops.where, (index > 0) & descent.goes_on(old))
            after.append(keras.tree.map_structure(choose, new, old))
            slopes += descent.slope(after[-1], plan, index % plan.rows.shape[0])
        return after, ops.concatenate(slopes)


def _pooled(plans: Sequence[Plan]) -> Plan:
    length = len(keras.tree.flatten(plans[0].batch)[0])
    return Plan(
        keras.tree.map_structure(lambda *x: np.concatenate(x), *(plan.batch for plan in plans)),
        np.hstack([plan.rows + rank * length for rank, plan in enumerate(plans)]),
        {name: np.hstack([plan.columns[name] for plan in plans]) for name in plans[0].columns},
        plans[0].schedule,
    )


def _finish(descents: Sequence[Descent], ends: Sequence[Course]) -> dict[str, float]:
    means: dict[str, float] = {}
    for descent, end in reversed(list(zip(descents, ends, strict=True))):
        means = descent.finish(end) | means
    return means
