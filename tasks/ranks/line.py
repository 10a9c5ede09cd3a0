"""A job and its ranks speak in lines of JSON, through the launcher's standard input and output.

Every launcher carries those, so no port has to be open between the hosts.
"""

import contextlib
import json
import logging
import os
from typing import Any

from rollyard.core import errors

_MARK = b"\x1erollyard "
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


def error_from(kind: str, text: str) -> errors.RollyardError:
    found: type[errors.RollyardError] = getattr(errors, kind, errors.RollyardError)
    return errors.LostError(text) if issubclass(found, errors.Interrupted) else found(text)


def log_to(descriptor: int, level: int) -> None:
    """Have what Rollyard logs said there."""
    ours = logging.getLogger("rollyard")
    ours.setLevel(level)
    ours.propagate = False
    ours.addHandler(_Relay(descriptor))


class _Relay(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            say(self._descriptor, level=record.levelno, text=record.getMessage())


def _encoded(message: dict[str, Any]) -> bytes:
    return _MARK + json.dumps(message).encode() + b"\n"
