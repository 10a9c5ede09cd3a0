"""A job and its ranks speak in lines of JSON, through the launcher's standard input and output.

Every launcher carries those, so no port has to be open between the hosts.
"""

import collections
import contextlib
import json
import logging
import os
import queue
import threading
from collections.abc import Iterator
from typing import IO, Any

from rollyard.core import errors

_MARK = b"\x1erollyard "
_LAST_WORDS = 12  # lines
_MOST_BYTES = 4000  # a longer write to a pipe may be mixed with another rank's


def say(descriptor: int, **message: Any) -> None:
    """A `text` that is too long loses its middle."""
    while len(line := _encoded(message)) > _MOST_BYTES and len(message.get("text", "")) > 100:
        text, kept = message["text"], len(message["text"]) * 2 // 5
        message["text"] = f"{text[:kept]}\n[...]\n{text[-kept:]}"
    os.write(descriptor, line)


def heard(line: bytes) -> dict[str, Any] | None:
    """None for what the launcher says itself. It may also have put a label before the mark."""
    try:
        message: dict[str, Any] = json.loads(line.partition(_MARK)[2])
    except ValueError:
        return None
    return message


class Listener:
    """Reads a process's streams in threads, so that it never waits for its output to be taken."""

    def __init__(self, *streams: IO[bytes] | None) -> None:
        self.last_words: collections.deque[str] = collections.deque(maxlen=_LAST_WORDS)
        """Of what was no message."""
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._readers = [
            threading.Thread(target=self._read, args=[stream], daemon=True) for stream in streams
        ]
        for reader in self._readers:
            reader.start()

    def messages(self, seconds: float = 0) -> Iterator[dict[str, Any]]:
        """Those that have come, after a wait for the first. Any other line comes as `printed`."""
        for _ in range(self._lines.qsize() or 1):  # a chatty process must not hold its listener
            try:
                said = self._lines.get(timeout=seconds)
            except queue.Empty:
                return
            if message := heard(said):
                yield message
            elif text := said.decode(errors="replace").rstrip():
                self.last_words.append(text)
                yield {"printed": text}

    def drain(self) -> None:
        """Once the process has ended."""
        for reader in self._readers:
            reader.join(1)

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            for said in stream:
                self._lines.put(said)


def error_from(kind: str, text: str) -> errors.RollyardError:
    found: type[errors.RollyardError] = getattr(errors, kind, errors.RollyardError)
    return errors.LostError(text) if issubclass(found, errors.Interrupted) else found(text)


def log_to(descriptor: int, level: int) -> None:
    """Have what Rollyard logs said there."""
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
            say(self._descriptor, level=record.levelno, text=record.getMessage())


def _encoded(message: dict[str, Any]) -> bytes:
    return _MARK + json.dumps(message).encode() + b"\n"
