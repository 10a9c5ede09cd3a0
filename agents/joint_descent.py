"""Several networks' updates at once: on two cores of one process, or across a team of ranks."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
from keras import ops

from rollyard.agents import backend
from rollyard.agents.backend import Tensor
from rollyard.agents.descent import Course, Descent, Plan
from rollyard.core.team import Team


class ThreadedDescent:
    """If several fail, the error is the last one's."""

    def __init__(self, descents: Sequence[Descent]) -> None:
        self._descents = descents
        self._cores = ThreadPoolExecutor(len(descents), "descent")

    def update(self, plans: Sequence[Plan]) -> list[dict[str, float]]:
        pairs = zip(self._descents, plans, strict=True)
        updates = [self._cores.submit(descent.update, plan) for descent, plan in pairs]
        return [update.result() for update in reversed(updates)][::-1]


class TeamDescent:
    """Each rank has an equal part of every minibatch. One sum for each step averages them all."""

    def __init__(self, descents: Sequence[Descent], team: Team, *, convolutional: bool) -> None:
        self._descents = descents
        self._team = team
        # XLA cannot call MPI. So the loop is a plain graph, which calls XLA once for each step.
        self._turn = backend.jit(self._step_and_slope, xla=backend.suits_xla(convolutional))
        self._compiled = backend.jit(self._steps, xla=False)

    def update(self, plans: Sequence[Plan]) -> list[dict[str, float]]:
        ends = self._compiled([descent.start() for descent in self._descents], list(plans))
        # Another kind of CPU may round Adam's arithmetic in another way.
        pairs = list(zip(self._descents, self._team.broadcast(backend.to_host(ends)), strict=True))
        return [descent.finish(end) for descent, end in reversed(pairs)][::-1]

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
