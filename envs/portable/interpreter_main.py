"""The script that `env.python` is given. Its first message is why it cannot serve, or empty."""

import importlib
import os
import sys
import types
from multiprocessing.connection import Connection

_NAME = "_rollyard"


def main(descriptor: str, core: str, envs: str, *import_paths: str) -> None:
    os.set_inheritable(int(descriptor), False)  # or the simulator's children would hide a crash
    connection = Connection(int(descriptor))
    if sys.path[0].endswith("portable"):
        del sys.path[0]
    del sys.argv[1:]

    # Only what is portable gets loaded, and Rollyard's own dependencies stay out of sight.
    package = sys.modules[_NAME] = types.ModuleType(_NAME)
    package.__path__ = [core, envs]
    process_group = importlib.import_module(f"{_NAME}.envs.portable.process_group")
    process_group.follow_parent()
    try:
        problem = _problem()
        server = None if problem else importlib.import_module(f"{_NAME}.envs.portable.server")
        connection.send_bytes(problem.encode(errors="replace"))
        if server:
            sys.path[:0] = import_paths
            server.serve(connection)
    except (EOFError, ConnectionError):
        process_group.end_group()


def _problem() -> str:
    if sys.version_info < (3, 9):  # noqa: UP036
        return f"is Python {sys.version.split()[0]}. Name one that is 3.9 or newer."
    try:
        importlib.import_module("gymnasium")
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        return f"cannot import Gymnasium ({cause}). Install gymnasium, 0.28 or newer, there."
    return ""


if __name__ == "__main__":
    main(*sys.argv[1:])
