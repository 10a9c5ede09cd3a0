"""Checksums of the code that an environment is made from."""

import contextlib
from collections.abc import Collection

from rollyard.core.errors import InputError
from rollyard.envs.factory import Factory
from rollyard.envs.interpreter import Interpreter
from rollyard.envs.portable.checksums import library_checksum
from rollyard.envs.portable.sources import find_sources, source_checksums


def code_fingerprint(factory: Factory) -> dict[str, str]:
    """By file, as the interpreter that runs the environment finds them."""
    if factory.recipe:
        return source_checksums(factory.recipe)
    with contextlib.closing(Interpreter(factory.config)) as interpreter:
        return dict(interpreter.ask("fingerprint"))


def source_paths(factory: Factory) -> dict[str, str]:
    """Where the files of that fingerprint lie."""
    if factory.recipe:
        return {name: str(path) for name, path in find_sources(factory.recipe).files.items()}
    with contextlib.closing(Interpreter(factory.config)) as interpreter:
        return dict(interpreter.ask("source_paths"))


def library_checksums(factory: Factory, names: Collection[str]) -> dict[str, str]:
    """Of installed top-level modules."""
    if factory.recipe or not names:
        return {name: library_checksum(name) for name in sorted(names)}
    with contextlib.closing(Interpreter(factory.config)) as interpreter:
        return dict(interpreter.ask("library_checksums", sorted(names)))


def require_importable(code: dict[str, str], key: str, importers: str) -> None:
    """By other processes, given the environment's fingerprint."""
    if any(name.startswith("__main__:") for name in code):
        raise InputError(
            f"{key}: {importers} cannot import an environment from the script or notebook that "
            "starts the run. Move it to a module of its own."
        )
