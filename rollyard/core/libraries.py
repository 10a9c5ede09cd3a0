"""Importing heavy libraries: their default settings, and the cores and memory they may use."""

import contextlib
import functools
import gc
import importlib.util
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollyard.core.errors import InputError

TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_DEFAULTS = {
    **TELEMETRY,
    # Start-up messages
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    # Keras would otherwise follow a file in the home directory.
    "KERAS_BACKEND": "tensorflow",
    # TensorFlow chooses oneDNN on some Intel CPUs only, but its convolutions are faster on AMD too.
    "TF_ENABLE_ONEDNN_OPTS": "1",
    # Take a GPU's memory as it is needed.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
THREAD_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "PJRT_NPROC")
"""The threads of TensorFlow and of JAX."""
_set_by_us: set[str] = set()
_blas_lock = threading.RLock()  # the limit is the whole process's


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory(root: Path = Path("/")) -> int:
    """Return the machine's memory in bytes, or less if a container or a scheduler limits it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _memory_limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int(file.read_text()))
    return min(limits)


def _memory_limit_files(root: Path) -> Iterator[Path]:
    """Those of this process's cgroup and of all above it, under cgroup v2 and v1."""
    own, top = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        for group in (nested := Path(path.lstrip("/")), *nested.parents):
            if not controllers:
                yield top / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield top / "memory" / group / "memory.limit_in_bytes"


def set_threads(counts: dict[str, str]) -> None:
    """Give `THREAD_VARIABLES` these values, or none. Those that the user has set stay."""
    while _set_by_us:
        os.environ.pop(_set_by_us.pop(), None)
    _set_by_us.update(counts.keys() - os.environ.keys())
    os.environ |= {name: counts[name] for name in _set_by_us}


def users_variables() -> dict[str, str]:
    """Return the environment variables, without the threads that are for this process alone."""
    return {name: value for name, value in os.environ.items() if name not in _set_by_us}


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep NumPy's products on one thread.

    With more, they round differently for each number of cores, and stall on a busy machine.
    """
    # threadpoolctl's own `limit` describes every library anew, which takes longer than acting does.
    with _blas_lock:
        threads = [(library, library.num_threads) for library in _blas()]
        for library, _ in threads:
            library.set_num_threads(1)
        try:
            yield
        finally:
            for library, count in threads:
                library.set_num_threads(count)


@functools.cache
def _blas() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def set_defaults() -> None:
    """Set the libraries' environment variables, unless the user has set them."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pause garbage collection during imports, where it would cost seconds and free nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


def require_extra(extra: str, needer: str, *modules: str) -> None:
    """Raise InputError if a module of an extra is missing. List a package before its modules."""
    if missing := next((name for name in modules if not importlib.util.find_spec(name)), None):
        raise InputError(
            f"{needer} needs {missing}. Install the {extra} extra: pip install '.[{extra}]' in "
            "Rollyard's folder."
        )
