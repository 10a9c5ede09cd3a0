"""Imports an environment's modules again, if they were edited after this process loaded them."""

import contextlib
import importlib
import importlib.util
import inspect
import logging
import sys
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from rollyard.core.errors import InputError
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.portable import file_accesses
from rollyard.envs.portable.builder import EnvBuilder
from rollyard.envs.portable.checksums import checksum, entry_checksum
from rollyard.envs.portable.source_files import (
    definitions,
    find_sources,
    is_installed,
    main_code_of,
)

logger = logging.getLogger(__name__)


def reload_edited(config: EnvConfig) -> None:
    """Call before a run or an evaluation starts, so that it uses the code that is on disk."""
    if not (builder := Factory.of(config).builder):
        return  # env.python starts a new process
    file_accesses.restart_logs()
    if outdated := _outdated(builder):
        _reload(outdated, builder, config)
    _require_current_imports(builder)


def _reload(outdated: set[str], builder: EnvBuilder, config: EnvConfig) -> None:
    names = [
        name
        for name, module in list(sys.modules.items())
        if name != "__main__" and getattr(module, "__dict__", {}).get("__file__") in outdated
    ]
    old = [definition for definition in definitions(builder) if definition.__module__ in names]
    for path in outdated:
        # Python trusts compiled code whose source has the same size and the same second.
        with contextlib.suppress(OSError):
            Path(importlib.util.cache_from_source(path)).unlink()
        file_accesses.loads.pop(path, None)
    for name in names:
        module, (package, _, own) = sys.modules.pop(name), name.rpartition(".")
        if getattr(sys.modules.get(package), own, None) is module:
            delattr(sys.modules[package], own)
    importlib.invalidate_caches()
    if names:
        logger.info("Importing again, after an edit: %s.", ", ".join(sorted(names)))
    _require_new(old, config)


def is_outdated(path: str) -> bool:
    """Whether a loaded module's source, or a file that it read as it loaded, has changed since."""
    return _has_changed(path, set())


def _require_new(old: list[object], config: EnvConfig) -> None:
    """Refuses an edited class that a script has registered by hand, since no import replaces it."""
    for name in (definition.__module__ for definition in old):  # each may register its ids again
        file_accesses.log_of(name).call(importlib.import_module, name)
    builder = Factory.of(config).builder
    if builder and (kept := [one for one in definitions(builder) if one in old]):
        raise InputError(
            f"{kept[0].__module__} was edited after {config.id} was registered with its old class. "
            "Register it again, or restart Python."
        )


def _require_current_imports(builder: EnvBuilder) -> None:
    """Refuses code in a notebook that still holds an old version of one of the user's modules."""
    if not (imported := main_code_of(builder).imported):
        return
    files = (
        name.removesuffix(".py").removesuffix("/__init__") for name in find_sources(builder).files
    )
    own = {name.replace("/", ".") for name in files}
    for value in imported:
        name = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if name in own and not _is_current(value, sys.modules.get(name)):
            raise InputError(
                f"{name} was edited after the notebook or script imported it. Run that import "
                f"again, and then the cells that define {builder.name}, or restart Python."
            )


def _is_current(value: Any, module: ModuleType | None) -> bool:
    if isinstance(value, ModuleType) or module is None:
        return value is module
    try:
        now = attrgetter(value.__qualname__)(module)
    except AttributeError:  # it never had a name there, as a lambda
        return True
    return inspect.unwrap(getattr(now, "__func__", now)) is inspect.unwrap(value)


def _outdated(builder: EnvBuilder) -> set[str]:
    """The sources that have changed since they were loaded, and those that import them."""
    imports = {
        str(path): set(map(str, imported))
        for path, imported in find_sources(builder).imports.items()
        if path.suffix == ".py"
    }
    for path in file_accesses.log_of(builder.name).modules:
        imports.setdefault(path, set())
    outdated = {path for path in imports if _has_changed(path, imports[path])}
    while more := {path for path in imports if imports[path] & outdated} - outdated:
        outdated |= more
    return outdated


def _has_changed(path: str, imported: set[str]) -> bool:
    if not (load := file_accesses.loads.get(path)):
        return _may_predate_its_source(Path(path))
    reloaded = (file_accesses.loads[other] for other in imported if other in file_accesses.loads)
    return (
        load.checksum != checksum(Path(path))
        or any(entry_checksum(file) != then for file, then in load.read.items())
        or any(other.is_edited and other.time > load.time for other in reloaded)
    )


def _may_predate_its_source(path: Path) -> bool:
    """Judges a module that was imported before the audit hook by the time of its compiled file."""
    status = path.stat()
    if status.st_mtime < psutil.Process().create_time() - 1 or is_installed(path):
        return False
    try:
        return Path(importlib.util.cache_from_source(str(path))).stat().st_mtime < status.st_mtime
    except OSError:
        return True
