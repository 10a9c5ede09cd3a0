"""Checksums of files, of folders' listings and of installed libraries."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import itertools
import os
import stat
import time
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

_SETTLED_SECONDS = 2  # file times are coarse, so a newer file may change again and keep its time
_SMALL_LIBRARY = 200  # modules
_known: dict[tuple[int, ...], str] = {}


def checksum(path: Path) -> str:
    """A file's SHA-256, or empty unless it is readable and has content. Results are cached."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        path = path.expanduser()
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and status.st_size:
            key = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
            found = _known.get(key) or _sha256(path)
            if time.time() - status.st_ctime > _SETTLED_SECONDS:
                _known[key] = found
            return found
    return ""


def listing_checksum(folder: Path) -> str:
    """The checksum of the names in a folder, without hidden files and editors' backups."""
    try:
        names = sorted(path.name for path in folder.expanduser().iterdir())
    except (OSError, ValueError, RuntimeError):
        return ""
    return _of_texts(n for n in names if not n.startswith((".", "__pycache__")) and n[-1] != "~")


def entry_checksum(name: str) -> str:
    """The checksum of a file or, if the name ends in a slash, of a folder's listing."""
    return listing_checksum(Path(name)) if name.endswith("/") else checksum(Path(name))


def library_checksum(name: str) -> str:
    """The checksum of an installed top-level module's version and, if it is short, its source."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return ""
    parts = []
    with contextlib.suppress(metadata.PackageNotFoundError):
        parts.append(metadata.version(name))
    for folder in map(Path, spec.submodule_search_locations or ()):
        modules = list(itertools.islice(folder.rglob("*.py"), _SMALL_LIBRARY + 1))
        counted = modules if len(modules) <= _SMALL_LIBRARY else folder.glob("*.py")
        parts += map(checksum, sorted(counted))
    if not spec.submodule_search_locations and spec.origin:
        parts.append(checksum(Path(spec.origin)))
    return _of_texts(parts)[:16]


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _of_texts(texts: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("/".join(texts))).hexdigest()
