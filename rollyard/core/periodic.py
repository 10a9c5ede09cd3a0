"""Repeating an action in a background thread."""

import contextlib
import contextvars
import logging
import threading
from collections.abc import Callable, Iterator

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def repeating(
    action: Callable[[], object], seconds: float, exit_seconds: float = 5
) -> Iterator[None]:
    """Call `action` now, every `seconds`, and once on exit, waiting up to `exit_seconds` then.

    A call that fails is simply repeated, so a server that is away never holds the work up.
    """
    closing = threading.Event()

    def attempt() -> None:
        try:
            action()
        except Exception:
            logger.debug("%s failed.", action, exc_info=True)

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
        thread.join(exit_seconds)
