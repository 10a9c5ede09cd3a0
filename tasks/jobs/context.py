"""What a process needs to take part in a step, and how rank 0 directs the other ranks."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

from rollyard.core.communicator import ALONE, Communicator
from rollyard.envs.spaces import Spaces
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.jobs.watchdog import Watchdog

T = TypeVar("T")
Item = TypeVar("Item")
Result = TypeVar("Result")


class StepContext:
    """The config and resources of one process. Only a `Job` also has the store."""

    def __init__(
        self,
        config: RunConfig,
        spaces: Spaces,
        watchdog: Watchdog,
        resources: contextlib.ExitStack,
        communicator: Communicator = ALONE,
    ) -> None:
        self.config = config
        self.spaces = spaces
        self.watchdog = watchdog
        self.resources = resources
        """What is entered here is closed when the work ends."""
        self.communicator = communicator
        self.input_files: Callable[[], Iterable[str]] = tuple
        """Gives the paths of the files that the environment is known to depend on."""
        self.parts: dict[object, Any] = {}
        """This rank's part of each `Replicated`."""
        self._warm: dict[object, Any] = {}

    def beat(self) -> None:
        """Tells the watchdog, and rank 0, that the work goes on."""
        self.watchdog.beat()
        self.communicator.show_life()

    def tick(self) -> None:
        """Does what `beat` does, at a place where it is safe to stop."""
        self.beat()

    def warm(self, build: Callable[[Self], T]) -> T:
        """Returns `build(self)`, made once, so that trainers and environments outlast a round."""
        if build not in self._warm:
            self._warm[build] = build(self)
        kept: T = self._warm[build]
        return kept


class Replicated(Generic[T]):
    """Rank 0's handle on an object that every rank makes, as `build(context, *arguments)`.

    The object replaces the last one that the same `build` made.
    """

    def __init__(self, context: StepContext, build: Callable[..., T], *arguments: Any) -> None:
        self._context, self._build = context, build
        self._on_every_rank(_make, arguments)
        self.own: T = context.parts[build]

    def call(self, method: Callable[..., Result], *arguments: Any) -> list[Result]:
        """Calls the method on every rank, and returns their results."""
        return self._on_every_rank(_call, method, arguments)

    def start_followers(self, method: Callable[[T], object]) -> None:
        """Has the other ranks call `method`, while the leader does its own part itself."""
        self._context.communicator.broadcast((_call, self._build, method, ()))

    def await_followers(self) -> None:
        self._context.communicator.report(None)

    def spread(
        self, method: Callable[[T, Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Yields the method's result for each item, in order. Each rank takes one at a time."""
        for wave in batched(items, self._context.communicator.size):
            yield from self._on_every_rank(_call_on_one, method, wave)[: len(wave)]

    def _on_every_rank(self, work: Callable[..., Any], *arguments: Any) -> list[Any]:
        communicator = self._context.communicator
        communicator.broadcast((work, self._build, *arguments))
        return communicator.report(work(self._context, self._build, *arguments))


def follow(context: StepContext) -> None:
    """Makes the calls that rank 0's `Replicated`s broadcast, until it broadcasts None."""
    call: Any
    while call := context.communicator.broadcast(None):
        work, *arguments = call
        context.communicator.report(work(context, *arguments))


def _make(context: StepContext, build: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    context.parts[build] = build(context, *arguments)


def _call(
    context: StepContext, build: object, method: Callable[..., T], arguments: tuple[Any, ...]
) -> T:
    return method(context.parts[build], *arguments)


def _call_on_one(
    context: StepContext, build: object, method: Callable[..., T], wave: list[Any]
) -> T | None:
    rank = context.communicator.rank
    return method(context.parts[build], wave[rank]) if rank < len(wave) else None


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    waiting = iter(items)
    while batch := list(itertools.islice(waiting, size)):
        yield batch
