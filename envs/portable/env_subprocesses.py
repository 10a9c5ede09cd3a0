"""Supervises the child processes that an environment starts with os.fork or multiprocessing.

A forked child gets the signal handlers that it would have had without Rollyard. A child that is
left running ends with this process, and does not keep this process from ending.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from multiprocessing.process import BaseProcess

from ...core import child_process
from ...core.errors import EnvError

_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
# Handlers from these packages are reset. Those that the user's own code installs are inherited.
_PACKAGES = {__name__.partition(".")[0], "prefect", "ray"}
_TERMINATE_SECONDS = 2


class _Children:
    """The children that one process starts inside `supervising`."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.depth = 0
        self._earlier: set[BaseProcess] = set()
        self._left_running: weakref.WeakSet[BaseProcess] = weakref.WeakSet()
        self._reader, writer = os.pipe()  # nothing is written: it closes when this process ends
        self._writer: int | None = writer
        # After multiprocessing has shut its pools down, and before it waits for every child.
        multiprocessing.util.Finalize(None, self.end, exitpriority=0)

    def enter(self) -> None:
        if not self.depth:
            self._earlier = set(multiprocessing.active_children())
        self.depth += 1

    def leave(self) -> None:
        self._left_running.update(self._running())
        self.depth -= 1

    def end(self, daemons: bool = True) -> None:
        children = [child for child in self._running() if daemons or not child.daemon]
        for child in children:
            child.terminate()
        deadline = time.monotonic() + _TERMINATE_SECONDS
        for child in children:
            multiprocessing.connection.wait([child.sentinel], max(0, deadline - time.monotonic()))
            child.kill()

    def close_writer(self) -> None:
        """Call it in a forked child, so that only the parent holds the pipe open."""
        if self._writer is not None:
            os.close(self._writer)
            self._writer = None

    def kill_this_child_with_its_parent(self) -> None:
        def wait() -> None:
            with contextlib.suppress(OSError):  # it has closed all that it inherited, to detach
                os.read(self._reader, 1)
                os.kill(os.getpid(), signal.SIGKILL)

        threading.Thread(target=wait, name="parent-watch", daemon=True).start()

    def _running(self) -> set[BaseProcess]:
        if os.getpid() != self.pid:
            return set()
        running = set(multiprocessing.active_children())
        started_inside = running - self._earlier if self.depth else set()
        return started_inside | (running & set(self._left_running))


_children: _Children | None = None
_forking = threading.local()
_lock = threading.RLock()
_prints_stacks = False
_has_enabled_faulthandler = False


def supervise() -> _Children:
    """Does what `supervising` does, for the rest of this process's life."""
    global _children
    reset_handlers_in_children()
    with _lock:
        if _children is None or _children.pid != os.getpid():
            _children = _Children()
        _children.enter()
        return _children


@contextlib.contextmanager
def supervising() -> Iterator[None]:
    """Children that start inside end when this process does. A program's others are left alone."""
    children = supervise()
    try:
        yield
    except BaseException:
        # Python waits for a ProcessPoolExecutor's work, which may be stuck, before any atexit hook.
        with contextlib.suppress(RuntimeError):  # it is shutting down already
            threading._register_atexit(children.end, daemons=False)  # type: ignore[attr-defined]
        raise
    finally:
        with _lock:
            children.leave()


def follow_parent() -> None:
    """Sets up a `ChildProcess` that runs environments. Call it first thing in the child."""
    global _has_enabled_faulthandler, _prints_stacks
    supervise()
    child_process.ignore_sigterm()
    faulthandler.enable()
    faulthandler.register(child_process.STACKS_SIGNAL)
    _has_enabled_faulthandler = _prints_stacks = True
    child_process.die_with_parent()


def is_faulthandler_the_users() -> bool:
    """Whether something other than `follow_parent` has enabled it, perhaps for a file."""
    return faulthandler.is_enabled() and not _has_enabled_faulthandler


def exit_if_forked(pid: int, error: BaseException) -> None:
    """Exits if an environment that was built in the process `pid` has raised in another.

    A child of os.fork that raises or calls sys.exit would otherwise go on as a copy of the run.
    """
    if os.getpid() == pid:
        return
    cause = exit_behind(error)
    is_silent = cause or isinstance(error, KeyboardInterrupt)
    lines = [] if is_silent else traceback.format_exception(type(error), error, error.__traceback__)
    _exit(cause.code if cause else 1, "".join(lines))


def exit_if_asked(method: str, error: BaseException) -> None:
    """Ends an environment's own subprocess if it called sys.exit as it played, as a crash would."""
    if (
        method in ("reset", "step")
        and isinstance(error, EnvError)
        and (cause := exit_behind(error))
    ):
        _exit(cause.code, f"{error}\n")


def exit_behind(error: BaseException) -> SystemExit | None:
    """The call of sys.exit that an error stands for, if there is one."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, SystemExit):
        cause = cause.__context__
    return cause if isinstance(cause, SystemExit) else None


def _exit(code: object, text: str) -> None:
    try:
        sys.stderr.write(text)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code if isinstance(code, int) else int(code is not None))


@functools.cache
def reset_handlers_in_children() -> None:
    """Signals are blocked across a fork, since Python drops those that reach a child too early."""
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_start_child)


def _block() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _start_child() -> None:
    global _lock
    _lock = threading.RLock()  # another of the parent's threads may have held it
    try:
        _reset_handlers()
        if _children:
            _children.close_writer()
            if _children.depth:
                _children.kill_this_child_with_its_parent()
    finally:
        _unblock()


def _reset_handlers() -> None:
    global _prints_stacks
    if _prints_stacks:
        faulthandler.unregister(child_process.STACKS_SIGNAL)
        _prints_stacks = False
    for number in _SIGNALS:
        handler = signal.getsignal(number)
        module = getattr(getattr(handler, "func", handler), "__module__", None) or ""
        if module.partition(".")[0] in _PACKAGES:
            # A KeyboardInterrupt that is due already would be raised in here, and be lost.
            raises = number == signal.SIGINT and number not in signal.sigpending()
            signal.signal(number, signal.default_int_handler if raises else signal.SIG_DFL)
