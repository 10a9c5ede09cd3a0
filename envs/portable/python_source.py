"""Reads and parses Python source, from any thread.

Python 3.11 raises SystemError if two threads build syntax trees at once (gh-106905). They
can switch only when the garbage collector calls Python code, so the collector is paused.
"""

from __future__ import annotations

import ast
import contextlib
import gc
import inspect
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.RLock()


def parse(source: str | bytes) -> ast.Module:
    with _alone():
        return ast.parse(source)


def source_of(definition: Any) -> str:
    with _alone():  # `inspect` finds a class by parsing its module
        return inspect.getsource(definition)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    with _lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()
