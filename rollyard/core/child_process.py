"""A subprocess that ends with its parent, and the messages that the two exchange.

The child leads a process group, so Ctrl-C reaches only the parent, which may still need the child
in order to save. The child's standard input is a pipe that closes when the parent dies.

`env.python` imports this module for the child's side, so it must load on Python 3.9.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import json
import logging
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any

from . import errors

STACKS_SIGNAL = signal.SIGUSR1
"""The signal on which a child prints the stacks of its threads."""
_EXIT_SECONDS = 5
_MESSAGE_MARK = b"\x1erollyard"
# A line of a message: its id, a part of its JSON, and + if more parts follow.
_MESSAGE_LINE = re.compile(_MESSAGE_MARK + rb" (\w+) (.*)([+.])\s*$")
_MOST_MESSAGE_BYTES = 3900  # a longer write to a pipe may be mixed with another process's
_MOST_PART_BYTES = 800  # Slurm cuts lines at 1,024 bytes, and puts other tasks' lines between
_KEPT_LINES = 12


class ChildProcess:
    """A running child. `options` are those of `subprocess.Popen`."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        if not options.get("start_new_session"):
            options["process_group"] = 0
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, **options)
        assert self._process.stdin
        self._input = self._process.stdin
        self._is_killed = False
        self.pid = self._process.pid

    def exit_status(self, seconds: float | None = 0) -> int | None:
        """Waits so long for the child to end. The status is None if it is still running."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def ending(self) -> str:
        """Says how the child ended."""
        return describe_exit(self._process.wait())

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def input_descriptor(self) -> int:
        return self._input.fileno()

    def close_input(self) -> None:
        """To the child, this looks like the death of its parent."""
        with contextlib.suppress(OSError):
            self._input.close()

    def kill(self) -> None:
        """Kills the child, and every process that it has started."""
        if not self._is_killed:  # later, its id may be another process's
            self._is_killed = True
            self.signal_group(signal.SIGKILL)
        self.close_input()
        self._process.wait()


class SocketChild(ChildProcess):
    """A child that exchanges messages on a socket of its own, so it may print what it likes.

    The child opens its end with `connect_to_parent`.
    """

    def __init__(
        self, command: Sequence[str], pass_fds: Sequence[int] = (), **options: Any
    ) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            descriptor = theirs.fileno()
            super().__init__(
                [*command, str(descriptor)], pass_fds=[descriptor, *pass_fds], **options
            )

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # if the child has ended, `receive` reports it
            self._connection.send_bytes(message)

    def has_message(self, seconds: float) -> bool:
        """Waits so long for a message, or for the child's end."""
        return self._connection.closed or self._connection.poll(seconds)

    def receive(self) -> bytes:
        """Raises EOFError if the child has ended. On a stall, the child prints its stacks."""
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            self.exit_status(_EXIT_SECONDS)
            self.kill()
            raise EOFError from None
        except errors.StallError:
            self.send_signal(STACKS_SIGNAL)
            time.sleep(0.2)  # for it to print them
            raise

    def kill(self) -> None:
        super().kill()
        self._connection.close()


class StdioChild(ChildProcess):
    """A child whose messages are marked lines of JSON, among whatever else it prints.

    Every MPI launcher carries such lines between hosts, so no port has to be open. The child uses
    `write_message` and `read_messages`. Threads read its output, so it never waits for its parent.
    """

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        super().__init__(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        self.last_printed: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)
        """The latest lines that were not messages."""
        self._messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._readers = [
            threading.Thread(target=self._read, args=[stream], daemon=True)
            for stream in (self._process.stdout, self._process.stderr)
        ]
        for reader in self._readers:
            reader.start()

    def send(self, **message: Any) -> None:
        with contextlib.suppress(OSError, ValueError):  # if the child has ended, its status tells
            write_message(self._input.fileno(), **message)

    def messages(self, seconds: float = 0) -> Iterator[dict[str, Any]]:
        """The messages so far, after a wait for the first. Other lines come as `printed`."""
        for _ in range(self._messages.qsize() or 1):  # a child that keeps printing must not hold us
            try:
                message = self._messages.get(timeout=seconds)
            except queue.Empty:
                return
            if "printed" in message:
                self.last_printed.append(message["printed"])
            yield message

    def last_messages(self) -> Iterator[dict[str, Any]]:
        """The remaining messages of a child that has ended."""
        for reader in self._readers:
            reader.join(1)
        return self.messages()

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            for message in read_messages(stream):
                self._messages.put(message)


def python_command(module: str, *options: str) -> list[str]:
    """The command that runs a module in this Python, ignoring the working directory's modules."""
    return [sys.executable, "-P", *options, "-m", module]


def describe_exit(status: int) -> str:
    return str(signal.strsignal(-status)) if status < 0 else f"exit code {status}"


def error_from(kind: str, text: str) -> errors.RollyardError:
    """The error that a child has reported by the name of its class."""
    found: type[errors.RollyardError] = getattr(errors, kind, errors.RollyardError)
    return errors.LostError(text) if issubclass(found, errors.Interrupted) else found(text)


# The child's side.


def die_with_parent() -> None:
    """Kills this process's group when the parent dies, and leaves standard input empty."""
    descriptor = os.dup(0)

    def wait() -> None:
        os.read(descriptor, 1)
        kill_own_group()

    threading.Thread(target=wait, daemon=True).start()
    if sys.platform == "linux":  # the kernel acts even if native code keeps that thread waiting
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)


def ignore_sigterm() -> None:
    """Schedulers signal every process of a job, but only the parent knows when it has saved."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # SIG_IGN would pass on to programs it starts


def kill_own_group() -> None:
    os.killpg(0, signal.SIGKILL)


@contextlib.contextmanager
def connect_to_parent() -> Iterator[Connection]:
    """The socket of a `SocketChild`. If the parent's end closes, this process's group is killed."""
    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)  # or this process's own children would hide its crash
    try:
        with Connection(descriptor) as connection:
            yield connection
    except (EOFError, ConnectionError):
        kill_own_group()


def write_message(descriptor: int, **message: Any) -> None:
    """Writes a message to or from a `StdioChild`. A `text` that is too long loses its middle."""
    while True:
        data, text = json.dumps(message).encode(), message.get("text", "")
        if len(data) <= _MOST_MESSAGE_BYTES or len(text) <= 100:
            break
        kept = len(text) * 2 // 5
        message["text"] = f"{text[:kept]}\n[...]\n{text[-kept:]}"
    start = b"%s %s " % (_MESSAGE_MARK, os.urandom(4).hex().encode())
    parts = [start + data[i : i + _MOST_PART_BYTES] for i in range(0, len(data), _MOST_PART_BYTES)]
    lines = b"+\n".join(parts) + b".\n"
    while lines:  # a signal cuts a long write short
        lines = lines[os.write(descriptor, lines) :]


def read_messages(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """The messages in the lines, and other lines as `printed`. A launcher may label each line."""
    unfinished: dict[bytes, bytes] = {}
    for line in lines:
        if found := _MESSAGE_LINE.search(line):
            key, part, end = found.groups()
            unfinished[key] = unfinished.get(key, b"") + part
            if end == b".":
                with contextlib.suppress(ValueError):  # another process's output has cut into it
                    yield json.loads(unfinished.pop(key))
        elif text := line.decode(errors="replace").rstrip():
            yield {"printed": text}


def forward_logs(descriptor: int, level: int) -> None:
    """Sends Rollyard's log records to the parent, as messages with a `level` and a `text`."""
    ours = logging.getLogger("rollyard")
    ours.setLevel(level)
    ours.propagate = False
    ours.addHandler(_LogForwarder(descriptor))


class _LogForwarder(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            write_message(self._descriptor, level=record.levelno, text=record.getMessage())
