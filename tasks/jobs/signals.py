"""Ctrl-C and SIGTERM, held back until the work can be saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from rollyard.core.errors import EnvError, Interrupted
from rollyard.envs.portable import env_subprocesses

# Signals belong to the whole process, and so does this: each one's number and when it came.
_received: list[tuple[int, float]] = []


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Inside, a signal only makes `pending` true. Nest it wherever a library sets handlers."""
    is_main = threading.current_thread() is threading.main_thread()  # no other may set handlers
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, _note) for number in numbers}
    try:
        with env_subprocesses.supervising():
            yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if is_main and previous[signal.SIGINT] is not _note:
            _received.clear()


def pending() -> bool:
    return bool(_received)


def raise_if_pending() -> None:
    if _received:
        raise Interrupted(_received[0][0])


def explaining(error: Exception) -> Exception:
    """Turns an environment's error into Interrupted after a signal, which hit its children too."""
    return Interrupted(_received[0][0]) if _received and isinstance(error, EnvError) else error


def _note(number: int, _frame: FrameType | None) -> None:
    # Supervisors often deliver one signal twice in a moment; only a person's second try insists.
    if _received and number == signal.SIGINT and time.monotonic() - _received[0][1] > 0.5:
        raise Interrupted(number)
    _received.append((number, time.monotonic()))
