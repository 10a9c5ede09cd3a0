"""Finding the user's source files, and their checksums."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib.util
import inspect
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from gymnasium.envs.registration import EnvSpec

from .recipes import Recipe

_NOT_THE_USERS = ("gymnasium", "rollyard")
_ENTRY_POINT = re.compile(r"\w+(\.\w+)*:[\w./-]+")


def source_checksums(recipe: Recipe) -> dict[str, str]:
    """By file: the modules that the config names, and the user's modules that those import.

    Imports are read from the source, so what else this process has loaded makes no difference.
    """
    maker, wrappers = recipe.maker, dict(recipe.wrappers)
    entry = maker.entry_point if isinstance(maker, EnvSpec) else maker
    names = [recipe.name, *wrappers, entry]
    pending = [name.partition(":")[0] for name in names if isinstance(name, str) and ":" in name]
    checksums = {}
    for definition in filter(callable, [entry, *wrappers.values()]):
        if (module := getattr(definition, "__module__", "")) != "__main__":
            pending.append(module)
            continue
        # The rest of a script is not the environment, and a notebook may have no source.
        with contextlib.suppress(OSError, TypeError):
            source = inspect.getsource(definition).encode()
            checksums[f"__main__:{definition.__name__}"] = hashlib.sha256(source).hexdigest()

    packages = {name.partition(".")[0] for name in pending}
    seen = {"__main__", ""}
    while pending:
        name = pending.pop()
        package = name.partition(".")[0]
        if name in seen or package in _NOT_THE_USERS:
            continue
        seen.add(name)
        spec = _find(name)
        if not spec or not spec.has_location or not spec.origin:
            continue
        path = Path(spec.origin)
        if package in packages or not is_installed(path):
            folders = name.split(".") if spec.submodule_search_locations else name.split(".")[:-1]
            checksums["/".join([*folders, path.name])] = checksum(path)
            pending += _imports(path, spec.parent or "") if path.suffix == ".py" else []
    return dict(sorted(checksums.items()))


def checksum(path: Path) -> str:
    """Empty for anything but a readable file with content."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        path = path.expanduser()
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                digest = hashlib.sha256()
                while block := file.read(2**20):
                    digest.update(block)
                return digest.hexdigest()
    return ""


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


def _imports(path: Path, package: str) -> Iterator[str]:
    yield package
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:  # never imported, then, or the environment would not have loaded
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Constant) and _ENTRY_POINT.fullmatch(str(node.value)):
            yield str(node.value).partition(":")[0]  # as given to `gym.register` or `gym.make`
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                yield from [module, *(f"{module}.{alias.name}" for alias in node.names)]


def is_installed(path: Path) -> bool:
    roots = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    roots += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return any(path.is_relative_to(root) for root in roots)
