"""Joining the Ray cluster that a job was started on."""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from rollyard.core.errors import LostError
from rollyard.core.libraries import require_extra

ON_CLUSTER = "ROLLYARD_ON_RAY"
"""The variable that is set, beside RAY_ADDRESS, for a job that may use the whole cluster."""


def is_on_cluster() -> bool:
    return bool(os.environ.get(ON_CLUSTER))


def join_cluster() -> None:
    """Connect to Ray, so that its tasks and actors work in a copy of the working directory.

    All of that directory is sent, so this is for a job, which works in a copy of its bundle.
    """
    for name in ("RAY_COLOR_PREFIX", "RAY_DEDUP_LOGS"):  # what actors print goes to a plain log
        os.environ.setdefault(name, "0")
    require_extra("ray", "A job on a Ray cluster", "ray")
    import ray

    if ray.is_initialized():
        return
    root = Path.cwd()
    paths = [Path(entry).resolve() for entry in sys.path]
    inside = [str(path.relative_to(root)) for path in paths if path.is_relative_to(root)]

    def import_from_the_copy() -> None:
        sys.path[:0] = [str(Path.cwd() / path) for path in inside]

    code = {"working_dir": str(root), "worker_process_setup_hook": import_from_the_copy}
    try:
        with keeping_sigterm():
            ray.init(runtime_env=code, logging_level=logging.WARNING)
    except ConnectionError as error:
        raise LostError(f"The job cannot join its Ray cluster: {error}") from None


@contextlib.contextmanager
def keeping_sigterm() -> Iterator[None]:
    """Restore the SIGTERM handler afterwards. Ray's exits at once, before a job can save."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
