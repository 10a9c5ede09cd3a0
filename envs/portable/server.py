"""The side of a worker on which the environment runs: it answers calls until it is told to end.

Run as a module, this is the program of an `env.parallel: process` worker.
"""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from ...core.child_process import connect_to_parent
from ...core.errors import EnvError, InputError, RollyardError
from . import env_subprocesses, serialization
from .builder import EnvBuilder, find_maker, find_wrappers
from .env_variables import Redactor
from .runner import EnvRunner, RunnerSettings, format_trace
from .seating import SeatSettings
from .shared_memory import SharedMemory
from .source_files import EnvSource


def serve(
    build: Callable[[], Any],
    receive: Callable[[], Any],
    send: Callable[[Any], None],
    owns_process: bool = True,
) -> None:
    """Calls methods of the object that `build` makes at the first request, until None arrives.

    A request holds a method's name and its arguments. The answer is the result, or the error.
    """
    target: Any = None
    pid = os.getpid()
    while request := receive():
        method, arguments = request
        try:
            target = target or build()
            send(getattr(target, method)(*arguments))
        except Exception as error:
            env_subprocesses.exit_if_forked(pid, error)
            if owns_process:
                env_subprocesses.exit_if_asked(method, error)
            send(error)
    if target and not isinstance(target, EnvSource):
        target.close()


class InterpreterServer:
    """Serves under `env.python`, where only built-in types can cross the connection.

    An answer holds the name of the error's class or None, the result or the error's message, and
    the episode's position, which the parent names if this process crashes.
    """

    def __init__(self, connection: Connection, setup: bytes) -> None:
        self._connection = connection
        self._id, self._wrappers, self._settings = serialization.loads(setup)
        self._runner: EnvRunner | None = None
        self._is_saving = False

    def run(self) -> None:
        serve(self._build, self._receive, self._send)

    def _build(self) -> EnvRunner | EnvSource:
        wrappers = find_wrappers(self._wrappers)
        builder = EnvBuilder(self._id, find_maker(self._id), wrappers, [])
        if self._settings is None:
            return EnvSource(builder)
        settings = RunnerSettings(*self._settings)
        redactor, seats = Redactor(*settings.redactor), SeatSettings(*settings.seats)
        self._runner = EnvRunner(builder, settings._replace(redactor=redactor, seats=seats))
        return self._runner

    def _receive(self) -> Any:
        request = serialization.loads(self._connection.recv_bytes())
        self._is_saving = request and request[0] == EnvRunner.state.__name__
        return request

    def _send(self, answer: Any) -> None:
        kind = None
        if isinstance(answer, RollyardError):
            kind, answer = type(answer).__name__, str(answer)
        elif isinstance(answer, Exception):
            kind, answer = EnvError.__name__, f"The environment raised:\n{format_trace(answer)}"
        position = self._runner and tuple(self._runner.position())
        convert = _refuse_state if self._is_saving else serialization.as_data
        self._connection.send_bytes(serialization.dumps((kind, answer, position), convert))


def _refuse_state(value: Any) -> None:
    raise InputError(
        f"A state holds a {type(value).__name__}, which cannot be saved. get_state may return "
        "numeric arrays, numbers, text and bytes, in dicts, lists and tuples. "
        "Or set env.restore=replay."
    )


def main() -> None:
    env_subprocesses.follow_parent()
    with connect_to_parent() as parent:
        sys.path[:], descriptor, pickled = parent.recv()
        os.set_inheritable(descriptor, False)
        memory = SharedMemory(descriptor)
        serve(
            lambda: pickle.loads(pickled)(),
            parent.recv,
            lambda answer: parent.send_bytes(memory.dumps(answer)),
        )


if __name__ == "__main__":
    main()
