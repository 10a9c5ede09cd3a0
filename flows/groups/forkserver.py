"""A process that imports the heavy libraries once, and then forks one process for each member.

A fork starts in milliseconds, and inherits nothing from the members before it. It is safe here
because this process only imports: it never runs TensorFlow, Prefect or the user's code. The
standard library's fork server would run the user's script again in every child.
"""

import contextlib
import gc
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeAlias

from rollyard.core.child_process import SocketChild, connect_to_parent, ignore_sigterm
from rollyard.core.errors import LostError, RollyardError
from rollyard.core.keras_import import importing_for_forks
from rollyard.core.libraries import importing, users_variables
from rollyard.envs.portable.env_subprocesses import follow_parent
from rollyard.tasks.jobs import signals
from rollyard.tasks.jobs.watchdog import exit_despite_threads

Work: TypeAlias = Callable[[Callable[[object], None]], None]
"""It is given a function that sends a message to the parent."""
_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_ROUND_SECONDS = 0.1


@dataclass(frozen=True)
class Exited:
    """The last message about a fork."""

    status: int


class Forkserver:
    def __init__(self, child: SocketChild) -> None:
        self._child = child

    def await_imports(self) -> None:
        """Raises what the imports have raised, such as that an extra is missing."""
        while not self._child.has_message(_ROUND_SECONDS):
            signals.raise_if_pending()
        if error := self._receive():
            raise error

    def start(self, key: str, work: Work) -> None:
        self._child.send(pickle.dumps((key, pickle.dumps(work))))

    def signal_all(self, number: int) -> None:
        self._child.send(pickle.dumps(number))

    def messages(self) -> Iterator[tuple[str, Any]]:
        """The messages so far, each with its sender's key. It waits a moment for the first."""
        seconds = _ROUND_SECONDS
        while self._child.has_message(seconds):
            key, message = self._receive()
            yield key, pickle.loads(message)
            seconds = 0

    def _receive(self) -> Any:
        try:
            return pickle.loads(self._child.receive())
        except EOFError:
            raise LostError("The process that starts the group's members has died.") from None


@contextlib.contextmanager
def open_forkserver(imports: Sequence[Callable[[], object]]) -> Iterator[Forkserver]:
    """The server and its forks are killed on the way out, or when this process dies."""
    child = SocketChild(
        [sys.executable, "-P", "-c", f"from {__name__} import main; main()"],
        # Torch's threads would otherwise spin on the cores that other members need.
        env={"OMP_WAIT_POLICY": "PASSIVE", **users_variables()},
        start_new_session=True,
    )
    try:
        child.send(pickle.dumps((sys.path, pickle.dumps(imports))))
        yield Forkserver(child)
    finally:
        child.kill()


def main() -> None:
    # A fork unblocks them once it has handlers, so that none is lost while it starts.
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    follow_parent()
    with connect_to_parent() as parent:
        sys.path[:], imports = parent.recv()
        try:
            with importing(), importing_for_forks():
                for load in pickle.loads(imports):
                    load()
        except RollyardError as error:
            parent.send(error)
            return
        parent.send(None)
        work, connection = _serve(parent)
    ignore_sigterm()  # the fork has reset the handlers
    with signals.deferred():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        pickle.loads(work)(connection.send)
    exit_despite_threads(0)
    gc.freeze()  # collecting all of TensorFlow's objects on the way out would take seconds


def _serve(parent: Connection) -> tuple[bytes, Connection]:
    """Returns only in a fork: its work, and its way back to here."""
    forks: dict[int, tuple[str, Connection]] = {}
    while True:
        wait([parent, *(ours for _, ours in forks.values() if not ours.closed)], _ROUND_SECONDS)
        for pid, (key, ours) in list(forks.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            for message in _received(ours):
                parent.send((key, message))
            if ended:
                forks.pop(pid)[1].close()
                parent.send((key, pickle.dumps(Exited(os.waitstatus_to_exitcode(status)))))
        match parent.recv() if parent.poll() else None:
            case int(number):
                for pid in forks:
                    os.kill(pid, number)
            case (key, work):
                ours, theirs = Pipe()
                if not (pid := os.fork()):
                    ours.close()
                    return work, theirs
                theirs.close()
                forks[pid] = (key, ours)


def _received(connection: Connection) -> Iterator[bytes]:
    try:
        while not connection.closed and connection.poll():
            yield connection.recv_bytes()
    except (EOFError, OSError):
        connection.close()
