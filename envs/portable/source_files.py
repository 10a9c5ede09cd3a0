"""Finds the user's source files that an environment or an agent is made from."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium.envs.registration import EnvSpec

from . import python_source
from .builder import EnvBuilder
from .checksums import checksum, library_checksum
from .file_accesses import library_of
from .main_code import MAIN, PREFIX, MainCode, is_from_main

_NOT_THE_USERS = ("gymnasium", "rollyard")
_ENTRY_POINT = re.compile(r"\w+(\.\w+)*:[\w./-]+")


class Sources(NamedTuple):
    files: dict[str, Path]
    """The modules that the config names, and the user's that those import, as `package/file.py`."""
    imports: dict[Path, set[Path]]
    """For each of those files, the others that it imports."""
    libraries: set[str]
    """The top-level names of the installed modules that they import."""
    named: list[str]
    """The modules that the config names."""


class EnvSource:
    """The code that an environment is made from, as the interpreter that runs it finds it."""

    def __init__(self, builder: EnvBuilder) -> None:
        self._builder = builder

    def paths(self) -> dict[str, str]:
        return {name: str(path) for name, path in find_sources(self._builder).files.items()}

    def checksums(self) -> dict[str, str]:
        found = {name: checksum(Path(path)) for name, path in self.paths().items()}
        return dict(sorted((found | main_code_of(self._builder).checksums()).items()))

    def library_checksums(self, names: list[str]) -> dict[str, str]:
        return {name: library_checksum(name) for name in names}


def find_sources(builder: EnvBuilder) -> Sources:
    maker = builder.maker
    entry = maker.entry_point if isinstance(maker, EnvSpec) else None
    names = [builder.name, *builder.callables, entry]
    named = [name.partition(":")[0] for name in names if isinstance(name, str) and ":" in name]
    named += [getattr(definition, "__module__", "") for definition in definitions(builder)]
    return sources_of(named, main_code_of(builder).modules)


def main_code_of(builder: EnvBuilder) -> MainCode:
    """The part of an environment that is in the running script or notebook."""
    maker = builder.maker
    named: dict[str, Any] = {**builder.callables}
    is_registered = isinstance(maker, EnvSpec)
    named[builder.name] = maker.entry_point if isinstance(maker, EnvSpec) else maker
    roots = {}
    for name, value in named.items():
        if name.startswith(PREFIX) and not (is_registered and name == builder.name):
            roots[name.removeprefix(PREFIX)] = value
        elif is_from_main(value):
            roots[getattr(value, "__name__", name)] = value
    return MainCode(roots)


def sources_of(named: list[str], imported: Iterable[str] = ()) -> Sources:
    """Follows imports in the modules' source, whatever else this process has loaded.

    A module that is only `imported` counts as a library if it is installed.
    """
    packages = {name.partition(".")[0] for name in named}
    sources = Sources({}, {}, set(), named)
    paths: dict[str, Path | None] = {MAIN: None, "": None}
    pending: list[tuple[str, Path | None]] = [(name, None) for name in [*named, *imported]]
    while pending:
        name, importer = pending.pop()
        package = name.partition(".")[0]
        if name not in paths and package not in _NOT_THE_USERS:
            paths[name], spec = None, _find(name)
            if not spec or not spec.has_location or not spec.origin:
                continue
            path = Path(spec.origin)
            if package in packages or not is_installed(path):
                folders = name.split(".")[: None if spec.submodule_search_locations else -1]
                paths[name] = sources.files["/".join([*folders, path.name])] = path
                sources.imports[path] = set()
                if path.suffix == ".py":
                    imports = _imports(path, checksum(path), spec.parent or "")
                    pending += [(one, path) for one in imports]
            elif library := library_of(str(path)):
                sources.libraries.add(library)
        if importer and (found := paths.get(name)):
            sources.imports[importer].add(found)
    return sources


def definitions(builder: EnvBuilder) -> list[Any]:
    """The classes and functions that the config names."""
    maker = builder.maker
    entry = maker.entry_point if isinstance(maker, EnvSpec) else maker
    return list(filter(callable, [entry, *builder.callables.values()]))


def import_paths() -> list[str]:
    """The working directory, and the folders in it that Python imports from, such as `src`."""
    root = Path.cwd()
    paths = [root, *(Path(entry).resolve() for entry in sys.path if Path(entry).is_dir())]
    inside = [path for path in paths if path.is_relative_to(root) and not is_installed(path)]
    return list(dict.fromkeys(str(path.relative_to(root)) for path in inside))


def _find(name: str) -> ModuleSpec | None:
    """Like `importlib.util.find_spec`, but without importing the packages on the way."""
    parent = name.rpartition(".")[0]
    if not parent:
        with contextlib.suppress(ValueError):
            return importlib.util.find_spec(name)
        return None
    found = _find(parent)
    if not found or not found.submodule_search_locations:
        return None
    with contextlib.suppress(KeyError):  # a namespace package whose parent is not loaded
        return PathFinder.find_spec(name, list(found.submodule_search_locations))
    return None


@functools.cache
def _imports(path: Path, _checksum: str, package: str) -> tuple[str, ...]:
    return tuple(_parsed_imports(path, package))


def _parsed_imports(path: Path, package: str) -> Iterator[str]:
    yield package
    try:
        tree = python_source.parse(path.read_bytes())
    except SyntaxError:  # never imported, then, or the environment would not have loaded
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Constant) and _ENTRY_POINT.fullmatch(str(node.value)):
            yield str(node.value).partition(":")[0]  # as given to `gym.register` or `gym.make`
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                written = "." * node.level + (node.module or "")
                module = importlib.util.resolve_name(written, package)
                yield from [module, *(f"{module}.{alias.name}" for alias in node.names)]


def is_installed(path: Path) -> bool:
    roots = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    roots += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return any(path.is_relative_to(root) for root in roots)
