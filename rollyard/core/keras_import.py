"""Imports Keras quietly and quickly, and has XLA keep its compiled code for later runs."""

import contextlib
import hashlib
import importlib
import os
import platform
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rollyard.core.libraries import usable_cores

_START_UP_MESSAGES = (b"before absl::InitializeLog()", b"oneDNN custom operations are on")
_MOST_CACHED = 300  # compiled functions, of about 200 kB each
_skipped: list[str] = []
_is_for_forks = False
_awaits_cache = False  # Keras is imported, but the cache, which depends on the threads, is not set


def import_quietly(module: str) -> None:
    """Import Keras, and then a module that uses it."""
    global _awaits_cache
    if "keras" not in sys.modules:
        with _without_start_up_messages(), _without_modules(_skipped):
            importlib.import_module("keras")
        _awaits_cache = True
    if _awaits_cache and not _is_for_forks:
        _awaits_cache = False
        backend = sys.modules["keras"].backend.backend()
        if backend == "tensorflow" and "TF_XLA_FLAGS" not in os.environ:
            _cache_compiled_code()
    importlib.import_module(module)


@contextlib.contextmanager
def importing_for_forks() -> Iterator[None]:
    """Inside, Keras is imported so that each fork of this process can still choose its threads."""
    global _is_for_forks
    _is_for_forks = True
    try:
        yield
    finally:
        _is_for_forks = False


def has_chosen_threads() -> bool:
    """Whether Keras's back end may have read the variables that set its threads."""
    return os.environ["KERAS_BACKEND"] in sys.modules and not _awaits_cache


def skip_optional_packages() -> None:
    """Keep Keras and TensorFlow from importing packages for audio, plots, S3 and TFLite.

    They take a third of the import's time. This is for Rollyard's own commands, since a user's
    program may want those parts.
    """
    _skipped[:] = ["scipy.signal", "matplotlib", "cv2", "boto3"]
    if os.environ.get("KERAS_BACKEND") == "tensorflow":
        _skipped.append("jax")


def xla_cache() -> Path | None:
    """Return the folder for XLA's compiled code, or None if others could write to it.

    The code suits one CPU and one number of threads. A power cut may leave a file of it empty, so
    every boot has a new folder.
    """
    from importlib import metadata

    import psutil

    root = Path(tempfile.gettempdir(), f"rollyard-xla-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        root.mkdir(mode=0o700)
    found = root.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o022 or not stat.S_ISDIR(found.st_mode):
        return None
    with contextlib.suppress(FileNotFoundError):  # another run is removing them too
        for file in sorted(root.glob("*/*.pb"), key=os.path.getmtime)[:-_MOST_CACHED]:
            file.unlink()
    key = [platform.node(), round(psutil.boot_time()), usable_cores()]
    key += [metadata.version("tensorflow")]
    key += [os.environ.get(name) for name in ("XLA_FLAGS", "TF_NUM_INTRAOP_THREADS")]
    return root / hashlib.sha256(repr(key).encode()).hexdigest()[:16]


def _cache_compiled_code() -> None:
    """Have TensorFlow read its flags now, since ranks on other hosts must not inherit them."""
    session = importlib.import_module("tensorflow.python.client.pywrap_tf_session")
    if folder := xla_cache():
        os.environ["TF_XLA_FLAGS"] = f'--tf_xla_persistent_cache_directory="{folder}"'
        session.TF_GetXlaConstantFoldingDisabled()  # public calls would start CUDA, before a fork
        del os.environ["TF_XLA_FLAGS"]


@contextlib.contextmanager
def _without_modules(names: list[str]) -> Iterator[None]:
    """Inside, importing one of these raises ImportError, unless it is loaded already."""
    absent = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


@contextlib.contextmanager
def _without_start_up_messages() -> Iterator[None]:
    """Leave out the lines that TensorFlow prints whatever its log level."""
    with tempfile.TemporaryFile() as captured, os.fdopen(os.dup(2), "wb") as errors:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(errors.fileno(), 2)
            captured.seek(0)
            errors.writelines(
                line for line in captured if not any(g in line for g in _START_UP_MESSAGES)
            )
