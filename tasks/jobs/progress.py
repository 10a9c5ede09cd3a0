"""Reports a step's progress to its listeners, such as a terminal or Prefect's UI."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from rollyard.tasks.records.heartbeats import Progress

_listeners: ContextVar[tuple[Callable[[Progress], None], ...]] = ContextVar("listeners", default=())


@contextlib.contextmanager
def listening(listener: Callable[[Progress], None]) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def report(progress: Progress) -> None:
    for listener in _listeners.get():
        listener(progress)
