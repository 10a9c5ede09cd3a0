"""The script that `env.python` runs. Its first message says why it cannot serve, or is empty."""

import importlib
import sys
import types
from multiprocessing.connection import Connection

_PACKAGE = "_rollyard"


def main() -> None:
    if sys.version_info < (3, 9):  # noqa: UP036 (it could not import the other modules)
        with Connection(int(sys.argv[-1])) as parent:
            parent.recv_bytes()
            version = sys.version.split()[0]
            parent.send_bytes(f"is Python {version}. Name one that is 3.9 or newer.".encode())
        return
    core_parent, envs_parent, *import_paths = sys.argv[1:-1]
    del sys.argv[1:-1]
    if sys.path[0].endswith("portable"):
        del sys.path[0]

    # Only the portable modules get loaded, and Rollyard's own dependencies stay out of sight.
    package = sys.modules[_PACKAGE] = types.ModuleType(_PACKAGE)
    package.__path__ = [core_parent, envs_parent]
    _load("envs.portable.env_subprocesses").follow_parent()
    with _load("core.child_process").connect_to_parent() as parent:
        setup, problem = parent.recv_bytes(), _gymnasium_problem()
        server = None if problem else _load("envs.portable.server")
        parent.send_bytes(problem.encode(errors="replace"))
        if server:
            sys.path[:0] = import_paths
            server.InterpreterServer(parent, setup).run()


def _load(module: str) -> types.ModuleType:
    return importlib.import_module(f"{_PACKAGE}.{module}")


def _gymnasium_problem() -> str:
    try:
        importlib.import_module("gymnasium")
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        return f"cannot import Gymnasium ({cause}). Install gymnasium, 0.28 or newer, there."
    return ""


if __name__ == "__main__":
    main()
