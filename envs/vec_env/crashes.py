"""What follows a simulator's crash: a restart of its subprocess, or advice if it had none."""

import atexit
import contextlib
import ctypes
import faulthandler
import logging
import os
import threading
from collections.abc import Iterator
from typing import NoReturn

from rollyard.core.child_process import ChildProcess
from rollyard.core.errors import EnvError
from rollyard.envs.config import EnvConfig
from rollyard.envs.portable.env_subprocesses import exit_behind, is_faulthandler_the_users

logger = logging.getLogger(__name__)
REMEDY = "With env.parallel=process, a simulator that crashes or exits is restarted."
RESTARTED = "a simulator crashed, and episodes were dropped"
"""Why a run is not exact after a restart."""
_RELAY = """
crashed=
while IFS= read -r line; do crashed=1; [ -z "$line" ] || printf "%s\\n" "$line"; done >&2
[ -z "$crashed" ] || printf "%s\\n" "$0" >&2
"""
_lock = threading.Lock()
_in_this_process: list[EnvConfig] = []
_reporting = contextlib.ExitStack()  # one for all of those, so that the remedy is named once


class CrashError(EnvError):
    """A subprocess has ended and was restarted, so the `lost` environments need a reset.

    If this was in a step, the others have taken it. Their next `step` only returns its result.
    """

    def __init__(self, message: str, lost: list[int] | None = None) -> None:
        super().__init__(message)
        self.lost = lost or []


class Restarts:
    """Counts the restarts of one `VecEnv`'s subprocesses."""

    def __init__(self, limit: int) -> None:
        self.count, self._limit = 0, limit

    def add(self, crash: EnvError) -> None:
        """Raises EnvError if the subprocess may not be restarted."""
        if self.count == self._limit:
            spent = f" It has been restarted {self.count:,} times (env.max_restarts)."
            raise EnvError(f"{crash}{spent if self.count else ''}") from None
        self.count += 1
        logger.warning(
            "%s Its episodes are dropped, and it is restarted (%d of at most %d times).",
            *(crash, self.count, self._limit),
        )


def advise_if_exited(error: BaseException) -> None:
    """Raises the error with the remedy, if an environment in this process called sys.exit."""
    if isinstance(error, EnvError) and exit_behind(error):
        raise EnvError(f"{error}\n{REMEDY}") from None


@contextlib.contextmanager
def explaining_a_crash(config: EnvConfig) -> Iterator[None]:
    """If this process crashes or exits inside, its stack is shown and the remedy is named."""
    if config.parallel == "process" or config.python:
        yield
        return
    with _lock:
        if not _in_this_process:
            advice = f"The process ended abruptly while {config.id} was running in it. {REMEDY}"
            _reporting.enter_context(_reporting_a_crash(advice))
        _in_this_process.append(config)
    try:
        yield
    finally:
        with _lock:
            _in_this_process.remove(config)
            if not _in_this_process:
                _reporting.close()


@contextlib.contextmanager
def _reporting_a_crash(advice: str) -> Iterator[None]:
    """A process that has crashed cannot print advice, so a shell does, after what it is sent.

    A fatal signal, `os._exit` and C's `exit` each write to the shell. SIGKILL writes nothing.
    """
    with contextlib.ExitStack() as stack:
        shell = ChildProcess(["/bin/sh", "-c", _RELAY, advice])
        stack.callback(atexit.unregister, atexit.register(shell.kill))
        stack.callback(shell.kill)
        pipe = shell.input_descriptor()
        if is_faulthandler_the_users():  # which keeps the stack, so any abrupt end gets the advice
            os.write(pipe, b"\n")
        else:
            is_enabled = faulthandler.is_enabled()
            faulthandler.enable(pipe)
            stack.callback(lambda: faulthandler.enable(2) if is_enabled else faulthandler.disable())
        stack.enter_context(_stack_at_os_exit(pipe))
        stack.enter_context(_line_at_native_exit(pipe))
        yield


@contextlib.contextmanager
def _stack_at_os_exit(descriptor: int) -> Iterator[None]:
    """No hook runs in `os._exit`, so the function is wrapped."""
    plain_exit, pids = os._exit, {os.getpid()}

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() in pids:  # a forked child ends so as a matter of course
            faulthandler.dump_traceback(descriptor, all_threads=False)
        plain_exit(status)

    os._exit = exit_with_stack
    try:
        yield
    finally:
        os._exit = plain_exit
        pids.clear()  # a module may have imported the wrapper meanwhile


@contextlib.contextmanager
def _line_at_native_exit(descriptor: int) -> Iterator[None]:
    """Leaves an empty line in the buffer of a C stream, which `exit` flushes."""
    libc = ctypes.CDLL(None)
    libc.fdopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.fdopen(os.dup(descriptor), b"w"))
    libc.fputs(b"\n", stream)
    try:
        yield
    finally:
        libc.fclose(stream)
