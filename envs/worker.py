"""The program that a `ProcessLane` runs."""

import contextlib
import pickle
import sys
from multiprocessing.connection import Connection

from rollyard.envs.portable.process_group import follow_parent
from rollyard.envs.runner import EnvRunner
from rollyard.envs.vec_env import serve


def main(descriptor: int) -> None:
    follow_parent()
    with Connection(descriptor) as connection, contextlib.suppress(EOFError, ConnectionError):
        sys.path[:], recipe = connection.recv()
        serve(lambda: EnvRunner(*pickle.loads(recipe)), connection.recv, connection.send)


if __name__ == "__main__":
    main(int(sys.argv[1]))
