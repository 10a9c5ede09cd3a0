"""Ray, for as long as a trainer needs it: the job's cluster, or else a private one."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

import ray

from rollyard.core.libraries import usable_cores
from rollyard.core.ray_cluster import is_on_cluster, join_cluster, keeping_sigterm


@contextlib.contextmanager
def running(processes: int) -> Iterator[None]:
    if ray.is_initialized():
        yield
    elif is_on_cluster():
        join_cluster()
        yield
    else:
        try:
            _start(processes)
            yield
        finally:
            ray.shutdown()


def _start(processes: int) -> None:
    paths = os.environ.get("PYTHONPATH", "")
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # so that workers import what this does
    try:
        with keeping_sigterm():
            ray.init(
                "local",
                num_cpus=max(usable_cores(), processes),  # or an actor would wait for ever
                include_dashboard=False,
                logging_level=logging.ERROR,
            )
    finally:
        os.environ["PYTHONPATH"] = paths
