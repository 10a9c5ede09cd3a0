"""A job's actors: up to one for each CPU of the cluster, started when there is work for them."""

import collections
import contextlib
import itertools
import logging
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollyard.core.ray_cluster import is_on_cluster, join_cluster
from rollyard.envs import input_paths
from rollyard.tasks.dependencies import provenance
from rollyard.tasks.distributed.ray.worker import BuildCall, PlayWorker, WorkerSpec, fingerprint
from rollyard.tasks.jobs.context import Item, Replicated, Result, StepContext, T

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_SECONDS_TO_LEAVE = 10
_LEAD = 2  # items for each CPU that may be begun beyond the one that is awaited


class _CpuSlot(NamedTuple):
    """One CPU of a node. In sorted order, the nodes take turns."""

    number: int
    node: str
    host: str


@dataclass
class _StartedWorker:
    actor: Any
    started: Any
    deadline: float
    """For its start. From then on it has a watchdog of its own, and Ray watches its node."""

    def is_overdue(self) -> bool:
        return time.monotonic() > self.deadline and not ray.wait([self.started], timeout=0)[0]


class WorkerPool:
    def __init__(self, context: StepContext) -> None:
        self._context = context
        config = context.config
        self._terms = WorkerSpec(
            provenance.release(),
            config.stall_seconds,
            pickle.dumps(config),
            context.spaces.describe(),
            fingerprint(config),
            input_paths.absolute_checksums(context.input_files()),
        )
        self._hired: dict[_CpuSlot, _StartedWorker] = {}
        self._busy: dict[Any, tuple[_CpuSlot, int]] = {}  # by the reference of the result
        self._places: list[_CpuSlot] = []
        context.resources.callback(self._close)

    def spread(
        self,
        recipe: BuildCall,
        own: Any,
        method: Callable[[Any, Any], Any],
        items: Iterable[Any],
    ) -> Iterator[Any]:
        """The results in order; an error too is raised in its turn.

        A node that loses an actor gets no more of these items. With no node left, `own` takes them.
        """
        self._drop_leftovers()
        self._places = _places()
        coming = enumerate(items)
        begun: dict[int, Any] = {}
        waiting: collections.deque[int] = collections.deque()
        done: dict[int, Any] = {}
        for turn in itertools.count():
            for index, item in itertools.islice(
                coming, max(0, 1 + _LEAD * len(self._places) - len(begun))
            ):
                begun[index] = item
                waiting.append(index)
            if not begun:
                return
            while turn not in done:
                self._context.tick()
                taken = {place for place, _ in self._busy.values()}
                for place in [p for p in self._places if p not in taken][: len(waiting)]:
                    index = waiting.popleft()
                    result = self._actor(place).work.remote(recipe, method, begun[index])
                    self._busy[result] = (place, index)
                if turn in waiting and not self._places:
                    waiting.remove(turn)
                    done[turn] = method(own, begun[turn])
                else:
                    waiting.extendleft(self._collect(done))
            del begun[turn]
            if isinstance(result := done.pop(turn), Exception):
                raise result
            yield result

    def _collect(self, done: dict[int, Any]) -> list[int]:
        """Wait a moment for results. Returns the items that were lost."""
        ray.wait(list(self._busy), timeout=_POLL_SECONDS)
        ready, _ = ray.wait(list(self._busy), num_returns=len(self._busy), timeout=0)
        lost = []
        for result, (place, index) in list(self._busy.items()):
            cause = None
            if result in ready:
                try:
                    done[index] = ray.get(result, timeout=_SECONDS_TO_LEAVE)
                except RayTaskError as error:  # a bug, with its traceback
                    done[index] = error
                except RayError as error:
                    cause = str(error).strip().rpartition("\n")[2]
            elif self._hired[place].is_overdue():
                cause = f"It did not start within {self._context.config.stall_seconds:g} s."
            else:
                continue
            del self._busy[result]
            if cause is not None:
                lost.append(index)
                self._give_up(place, cause)
        return lost

    def _give_up(self, place: _CpuSlot, cause: str) -> None:
        ray.kill(self._hired.pop(place).actor)
        if place in self._places:
            self._places = [other for other in self._places if other.node != place.node]
            logger.warning(
                "A player on the Ray node %s was lost. Its episodes are played elsewhere. %s",
                *(place.host, cause),
            )

    def _actor(self, place: _CpuSlot) -> Any:
        if place not in self._hired:
            # It reserves no CPU: a trainer's actors may hold them all while it waits for a score.
            there = NodeAffinitySchedulingStrategy(place.node, soft=False)
            kind = ray.remote(PlayWorker).options(num_cpus=0, scheduling_strategy=there)
            actor = kind.remote(self._terms, place.host)
            deadline = time.monotonic() + self._context.config.stall_seconds
            self._hired[place] = _StartedWorker(actor, actor.__ray_ready__.remote(), deadline)
        return self._hired[place].actor

    def _drop_leftovers(self) -> None:
        """Work that was begun ahead, and whose results nobody came for."""
        while self._busy:
            _, (place, _) = self._busy.popitem()
            ray.kill(self._hired.pop(place).actor)

    def _close(self) -> None:
        with contextlib.suppress(RayError):
            self._drop_leftovers()
            leaving = [hired.actor.close.remote() for hired in self._hired.values()]
            ray.wait(leaving, num_returns=len(leaving), timeout=_SECONDS_TO_LEAVE)
            for hired in self._hired.values():
                ray.kill(hired.actor)


def _places() -> list[_CpuSlot]:
    return sorted(
        _CpuSlot(number, node["NodeID"], node["NodeName"])
        for node in ray.nodes()
        if node["Alive"]
        for number in range(int(node["Resources"].get("CPU", 0)))
    )


class RayReplicated(Replicated[T]):
    """A step that has ranks, or no cluster, spreads as it always does."""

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
        from rollyard.tasks.distributed.ray.worker import BuildCall

        recipe = BuildCall(self._build, self._arguments)
        return self._context.warm(WorkerPool).spread(recipe, self.own, method, items)
