"""The program that a `ProcessLane` runs."""

import contextlib
import faulthandler
import os
import pickle
import signal
import sys
import threading
from multiprocessing.connection import Connection

from rollyard.envs.lanes import serve
from rollyard.envs.simulator import Simulator


def main(descriptor: int) -> None:
    # Schedulers signal every process of a job, but only the parent knows when it has saved.
    signal.signal(signal.SIGTERM, lambda *_: None)
    faulthandler.register(signal.SIGUSR1)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with Connection(descriptor) as connection, contextlib.suppress(EOFError, ConnectionError):
        sys.path[:], recipe = connection.recv()
        serve(lambda: Simulator(*pickle.loads(recipe)), connection.recv, connection.send)


def _end_with_parent() -> None:
    """Standard input closes when the parent dies. Take along whatever the simulator started."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]))
