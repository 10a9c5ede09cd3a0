"""Checksums of the source files and libraries that an environment is made from."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

from rollyard.core.errors import InputError
from rollyard.envs.factory import Factory
from rollyard.envs.portable.main_code import PREFIX
from rollyard.envs.portable.source_files import EnvSource, main_code_of
from rollyard.envs.vec_env.workers import InterpreterWorker


def code_fingerprint(factory: Factory) -> dict[str, str]:
    """The checksum of each of the environment's source files, by the file's name."""
    return _inspect(factory, EnvSource.checksums)


def source_paths(factory: Factory) -> dict[str, str]:
    """The path of each file in the fingerprint."""
    return _inspect(factory, EnvSource.paths)


def library_checksums(factory: Factory, names: Collection[str]) -> dict[str, str]:
    """The checksums of installed top-level modules."""
    return _inspect(factory, EnvSource.library_checksums, sorted(names)) if names else {}


def main_variables(factory: Factory) -> dict[str, str]:
    """The checksum of each variable of the running script or notebook that the environment uses."""
    return main_code_of(factory.builder).variable_checksums() if factory.builder else {}


def main_numbers(factory: Factory) -> set[str]:
    """Those of the `main_variables` that hold only numbers."""
    return main_code_of(factory.builder).numbers() if factory.builder else set()


def main_constants(factory: Factory) -> set[str]:
    """Those of the `main_variables` whose change is an edit, whatever a replay shows."""
    return main_code_of(factory.builder).constants() if factory.builder else set()


def require_importable(code: dict[str, str], key: str, importers: str) -> None:
    """Refuses an environment whose fingerprint shows that other processes cannot import it."""
    if any(name.startswith(PREFIX) for name in code):
        raise InputError(
            f"{key}: {importers} cannot import what is defined in the script or notebook that "
            "starts the run. Move it to a module of its own."
        )


def _inspect(
    factory: Factory, method: Callable[..., dict[str, str]], *arguments: Any
) -> dict[str, str]:
    """Calls a method of `EnvSource` in the interpreter that runs the environment."""
    if factory.builder:
        return method(EnvSource(factory.builder), *arguments)
    with contextlib.closing(InterpreterWorker(factory.config)) as worker:
        return worker.call(method, *arguments)
