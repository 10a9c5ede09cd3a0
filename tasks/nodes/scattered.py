"""`Everywhere`, for work that any node of a Ray cluster can take."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rollyard.core.clusters import is_on_cluster, join_cluster
from rollyard.tasks.jobs.seat import Everywhere, Item, Result, Seat, T


class Scattered(Everywhere[T]):
    """A step that has ranks, or no cluster, spreads as it always does."""

    def __init__(self, seat: Seat, build: Callable[..., T], *arguments: Any) -> None:
        super().__init__(seat, build, *arguments)
        self._arguments = None
        if is_on_cluster() and seat.team.size == 1:
            join_cluster()
            import ray

            self._arguments = ray.put(arguments)

    def spread(
        self, method: Callable[[T, Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        if self._arguments is None:
            return super().spread(method, items)
        from rollyard.tasks.nodes.hand import Recipe
        from rollyard.tasks.nodes.hands import Hands

        recipe = Recipe(self._build, self._arguments)
        return self._seat.warm(Hands).spread(recipe, self.own, method, items)
