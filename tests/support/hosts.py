"""Environments that depend on the machine and the process that they run in."""

import json
import os
import socket
import sys
from pathlib import Path

from threadpoolctl import threadpool_info

from tests.support.forking import Idle


class Priced(Idle):
    def __init__(self, path):
        self.price = float(Path(path).read_text())

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.price, *rest


class Noting(Idle):
    """Writes what its process was given into the folder `NOTES`."""

    def __init__(self):
        mpi = sys.modules.get("mpi4py.MPI")
        note = {
            "host": socket.gethostname(),
            "variables": dict(os.environ),
            "cores": len(os.sched_getaffinity(0)),
            "blas_threads": max(pool["num_threads"] for pool in threadpool_info()),
        }
        name = f"rank-{mpi.COMM_WORLD.rank}" if mpi else f"process-{os.getpid()}"
        Path(os.environ["NOTES"], name).write_text(json.dumps(note))


def notes(folder, kind="rank"):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{kind}-*"))]
