"""Asking lanes to do things. All are asked before any is awaited, so they work side by side."""

from collections.abc import Generator, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from rollyard.core.errors import EnvError, NonFiniteError
from rollyard.core.protocols import Arrays
from rollyard.envs.observations import concatenate
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import Lane

T = TypeVar("T")
Routine: TypeAlias = Generator[None, None, T]
"""Work with one lane, written straight down. It yields while the lane is busy."""


def ask(lane: Lane, method: str, *arguments: Any) -> Any:
    lane.send(method, *arguments)
    return lane.receive()


def ask_each(lanes: Sequence[Lane], method: str, arguments: Any = None) -> list[Any]:
    """Call a method in every lane, with one argument each if `arguments` is given."""
    if arguments is None:
        for lane in lanes:
            lane.send(method)
    else:
        for index, lane in enumerate(lanes):
            lane.send(method, arguments[index])
    return [lane.receive() for lane in lanes]


def call(lane: Lane, method: str, *arguments: Any) -> Routine[Any]:
    """`ask`, inside a routine."""
    lane.send(method, *arguments)
    yield
    return lane.receive()


def side_by_side(routines: Iterable[Routine[T]]) -> list[T]:
    running = dict(enumerate(routines))
    results: dict[int, T] = {}
    while running:
        for index, routine in list(running.items()):
            try:
                next(routine)
            except StopIteration as finished:
                results[index] = finished.value
                del running[index]
    return [results[index] for index in sorted(results)]


def observe(
    lanes: Sequence[Lane], spaces: Spaces, seen: Sequence[Any], over: Sequence[int] = ()
) -> Arrays:
    """What the lanes saw, as a checked batch. `over` lists those whose episodes have ended."""
    try:
        return spaces.read(seen, over)
    except (EnvError, NonFiniteError):
        pass  # look at them one by one, to name the episode
    batches = []
    for index, lane in enumerate(lanes):
        try:
            batches.append(spaces.read([seen[index]], [0] if index in over else []))
        except (EnvError, NonFiniteError) as error:
            raise type(error)(f"In {ask(lane, 'where')}: {error}.") from None
    return concatenate(batches)
