"""Checksums of the user's code that an environment is made from."""

import contextlib

from rollyard.envs.factory import Factory
from rollyard.envs.interpreter import Interpreter
from rollyard.envs.portable.sources import source_checksums


def code_fingerprint(factory: Factory) -> dict[str, str]:
    """By file, as the interpreter that runs the environment finds them."""
    if factory.recipe:
        return source_checksums(factory.recipe)
    with contextlib.closing(Interpreter(factory.config)) as interpreter:
        return dict(interpreter.ask("fingerprint"))
