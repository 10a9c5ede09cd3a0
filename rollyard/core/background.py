"""Chores that go on beside the main thread's work."""

import contextlib
import contextvars
import logging
import threading
from collections.abc import Callable, Iterator

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def repeating(chore: Callable[[], None], seconds: float, farewell: float = 5) -> Iterator[None]:
    """Do `chore` now, every `seconds`, and once more on the way out, which waits `farewell`.

    A chore that fails is simply done again, so a server that is away never holds the work up.
    """
    closing = threading.Event()

    def attempt() -> None:
        try:
            chore()
        except Exception:
            logger.debug("%s failed.", chore, exc_info=True)

    def repeat() -> None:
        attempt()
        while not closing.wait(seconds):
            attempt()
        attempt()

    # The copy of the context carries Prefect's settings and flow run into the thread.
    thread = threading.Thread(target=contextvars.copy_context().run, args=[repeat], daemon=True)
    thread.start()
    try:
        yield
    finally:
        closing.set()
        thread.join(farewell)
