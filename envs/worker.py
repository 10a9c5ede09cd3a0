"""The program that a `ProcessLane` runs."""

import contextlib
import pickle
import sys
from multiprocessing.connection import Connection

from rollyard.envs.lanes import serve
from rollyard.envs.portable.lifeline import follow_parent
from rollyard.envs.simulator import Simulator


def main(descriptor: int) -> None:
    follow_parent()
    with Connection(descriptor) as connection, contextlib.suppress(EOFError, ConnectionError):
        sys.path[:], recipe = connection.recv()
        serve(lambda: Simulator(*pickle.loads(recipe)), connection.recv, connection.send)


if __name__ == "__main__":
    main(int(sys.argv[1]))
