"""A job's Ray workers: up to one for each CPU of the cluster, started when there is work."""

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

from rollyard.envs import input_paths
from rollyard.tasks.dependencies import provenance
from rollyard.tasks.distributed.ray.worker import BuildCall, PlayWorker, WorkerSpec, fingerprint
from rollyard.tasks.jobs.context import StepContext

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_CLOSE_SECONDS = 10
_LOOKAHEAD = 2  # items for each CPU that may be begun beyond the one that is awaited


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
    """The time by which it must have started. After that, its own watchdog and Ray watch it."""

    def is_overdue(self) -> bool:
        return time.monotonic() > self.deadline and not ray.wait([self.started], timeout=0)[0]


class WorkerPool:
    def __init__(self, context: StepContext) -> None:
        self._context = context
        config = context.config
        self._spec = WorkerSpec(
            provenance.release(),
            config.stall_seconds,
            pickle.dumps(config),
            context.spaces.describe(),
            fingerprint(config),
            input_paths.absolute_checksums(context.input_files()),
        )
        self._workers: dict[_CpuSlot, _StartedWorker] = {}
        self._busy: dict[Any, tuple[_CpuSlot, int]] = {}  # by the reference of the result
        self._slots: list[_CpuSlot] = []
        context.resources.callback(self._close)

    def spread(
        self, call: BuildCall, own: Any, method: Callable[[Any, Any], Any], items: Iterable[Any]
    ) -> Iterator[Any]:
        """Yields the results in order. An item's error is raised where its result would come.

        A node that loses a worker gets no more of these items. With no node left, `own` takes them.
        """
        self._drop_leftovers()
        self._slots = _cpu_slots()
        upcoming = enumerate(items)
        begun: dict[int, Any] = {}
        waiting: collections.deque[int] = collections.deque()
        done: dict[int, Any] = {}
        for awaited in itertools.count():
            room = max(0, 1 + _LOOKAHEAD * len(self._slots) - len(begun))
            for index, item in itertools.islice(upcoming, room):
                begun[index] = item
                waiting.append(index)
            if not begun:
                return
            while awaited not in done:
                self._context.tick()
                taken = {slot for slot, _ in self._busy.values()}
                for slot in [one for one in self._slots if one not in taken][: len(waiting)]:
                    index = waiting.popleft()
                    result = self._actor(slot).work.remote(call, method, begun[index])
                    self._busy[result] = (slot, index)
                if awaited in waiting and not self._slots:
                    waiting.remove(awaited)
                    done[awaited] = method(own, begun[awaited])
                else:
                    waiting.extendleft(self._collect(done))
            del begun[awaited]
            if isinstance(result := done.pop(awaited), Exception):
                raise result
            yield result

    def _collect(self, done: dict[int, Any]) -> list[int]:
        """Waits a moment for results, and returns the indices of the items that were lost."""
        ray.wait(list(self._busy), timeout=_POLL_SECONDS)
        ready, _ = ray.wait(list(self._busy), num_returns=len(self._busy), timeout=0)
        lost = []
        for result, (slot, index) in list(self._busy.items()):
            cause = None
            if result in ready:
                try:
                    done[index] = ray.get(result, timeout=_CLOSE_SECONDS)
                except RayTaskError as error:  # a bug, with its traceback
                    done[index] = error
                except RayError as error:
                    cause = str(error).strip().rpartition("\n")[2]
            elif self._workers[slot].is_overdue():
                cause = f"It did not start within {self._context.config.stall_seconds:g} s."
            else:
                continue
            del self._busy[result]
            if cause is not None:
                lost.append(index)
                self._drop_node(slot, cause)
        return lost

    def _drop_node(self, slot: _CpuSlot, cause: str) -> None:
        ray.kill(self._workers.pop(slot).actor)
        if slot in self._slots:
            self._slots = [other for other in self._slots if other.node != slot.node]
            logger.warning(
                "A player on the Ray node %s was lost. Its episodes are played elsewhere. %s",
                *(slot.host, cause),
            )

    def _actor(self, slot: _CpuSlot) -> Any:
        if slot not in self._workers:
            # It reserves no CPU: a trainer's actors may hold them all while it waits for a score.
            on_node = NodeAffinitySchedulingStrategy(slot.node, soft=False)
            kind = ray.remote(PlayWorker).options(num_cpus=0, scheduling_strategy=on_node)
            actor = kind.remote(self._spec, slot.host)
            deadline = time.monotonic() + self._context.config.stall_seconds
            self._workers[slot] = _StartedWorker(actor, actor.__ray_ready__.remote(), deadline)
        return self._workers[slot].actor

    def _drop_leftovers(self) -> None:
        """Kills the workers that still work ahead on items whose results were never asked for."""
        while self._busy:
            _, (slot, _) = self._busy.popitem()
            ray.kill(self._workers.pop(slot).actor)

    def _close(self) -> None:
        with contextlib.suppress(RayError):
            self._drop_leftovers()
            closing = [worker.actor.close.remote() for worker in self._workers.values()]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
            for worker in self._workers.values():
                ray.kill(worker.actor)


def _cpu_slots() -> list[_CpuSlot]:
    return sorted(
        _CpuSlot(number, node["NodeID"], node["NodeName"])
        for node in ray.nodes()
        if node["Alive"]
        for number in range(int(node["Resources"].get("CPU", 0)))
    )
