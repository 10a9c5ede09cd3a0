"""Spreads a step's work over a Ray cluster, if it is on one. Only then is Ray imported."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rollyard.core.ray_cluster import is_on_cluster, join_cluster
from rollyard.tasks.jobs.context import Item, Replicated, Result, StepContext, T


class RayReplicated(Replicated[T]):
    """A step that has MPI ranks, or no cluster, spreads its work as `Replicated` does."""

    def __init__(self, context: StepContext, build: Callable[..., T], *arguments: Any) -> None:
        super().__init__(context, build, *arguments)
        self._arguments = None
        if is_on_cluster() and context.communicator.size == 1:
            join_cluster()
            import ray

            self._arguments = ray.put(arguments)

    def spread(
        self, method: Callable[[T, Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        if self._arguments is None:
            return super().spread(method, items)
        from rollyard.tasks.distributed.ray.pool import WorkerPool
        from rollyard.tasks.distributed.ray.worker import BuildCall

        call = BuildCall(self._build, self._arguments)
        return self._context.warm(WorkerPool).spread(call, self.own, method, items)
