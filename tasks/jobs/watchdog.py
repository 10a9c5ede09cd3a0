"""The watchdog, which ends work that has stopped making progress."""

import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self

from rollyard.core.errors import StallError

_GRACE_SECONDS = 15
_THREADS_SECONDS = 10
_STDERR = 2


class Watchdog:
    """Without a `beat` for `seconds`, prints every thread's stack and raises StallError.

    Only the main thread can be made to raise, and not while native code refuses to return.
    If the error has had no effect after a grace period, the process is ended with status 1.
    """

    def __init__(self, seconds: float, activity: str) -> None:
        self.activity = activity
        self._seconds = seconds
        self._interval = min(1, seconds / 4)
        self.allowance = seconds
        self._is_saving = False
        self._armed_for = seconds
        self._idle = 0.0
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._can_raise = threading.current_thread() is threading.main_thread()
        self._previous: Any = None

    def beat(self) -> None:
        self._idle = 0

    def hurry(self, seconds: float) -> None:
        """From now on, allow no more than this, except while `saving`."""
        self.allowance = min(seconds, self._seconds)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        self._is_saving = True
        try:
            yield
        finally:
            self._is_saving = False
            self.beat()

    @property
    def _limit(self) -> float:
        return self._seconds if self._is_saving else self.allowance

    def __enter__(self) -> Self:
        if self._can_raise:
            self._previous = signal.signal(signal.SIGUSR2, self._raise)
        self._arm_last_resort()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()
        if self._can_raise:
            signal.signal(signal.SIGUSR2, self._previous)

    def _watch(self) -> None:
        raised = False
        while not self._over.wait(self._interval):
            if self._limit != self._armed_for:
                self._idle = 0
            if self._idle == 0:
                self._arm_last_resort()
            self._idle += self._interval
            if self._idle > self._limit and not raised:
                raised = True
                faulthandler.dump_traceback(_STDERR)
                if self._can_raise:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)

    def _arm_last_resort(self) -> None:
        """Sets a timer in C, which fires even if a hung library holds the interpreter's lock."""
        self._armed_for = self._limit
        faulthandler.dump_traceback_later(self._limit + _GRACE_SECONDS, exit=True, file=_STDERR)

    def _raise(self, _number: int, frame: FrameType | None) -> None:
        place = f" in {frame.f_code.co_filename}, line {frame.f_lineno}" if frame else ""
        raise StallError(
            f"{self.activity} made no progress for {self._limit:g} s{place}; the stacks are "
            "above. If it is only slow, raise stall_seconds."
        )


def exit_despite_threads(status: int) -> None:
    """Makes sure that the program exits. Python would wait for ever for an environment's thread."""
    is_exiting = threading.Event()

    def watch() -> None:
        is_exiting.wait()
        time.sleep(_THREADS_SECONDS)
        others = set(threading.enumerate()) - {threading.main_thread()}
        if names := ", ".join(sorted(thread.name for thread in others if not thread.daemon)):
            try:
                print(f"Not waiting for threads that were left running: {names}.", file=sys.stderr)
                atexit._run_exitfuncs()
                sys.stdout.flush()
            finally:
                os._exit(status)

    threading.Thread(target=watch, name="exit-watch", daemon=True).start()
    # Unlike an atexit hook, this runs before Python waits for threads.
    threading._register_atexit(is_exiting.set)  # type: ignore[attr-defined]
