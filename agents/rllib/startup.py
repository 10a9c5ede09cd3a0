"""Imports RLlib quietly and without TensorFlow, and starts Ray for a trainer."""

import contextlib
import functools
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator

from rollyard.core.libraries import usable_cores
from rollyard.core.ray_cluster import is_on_cluster, join_cluster, keeping_sigterm


@functools.cache
def import_rllib() -> None:
    """Import RLlib without TensorFlow, which would cost each of RLlib's processes seconds."""
    os.environ.setdefault("RLLIB_TEST_NO_TF_IMPORT", "1")
    # dm_control chooses its renderer as it is imported, which is for its environments to do.
    is_withheld = sys.modules.setdefault("dm_control", None) is None  # type: ignore[arg-type]
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module("ray.rllib")
    finally:
        logging.disable(logging.NOTSET)
        if is_withheld:
            del sys.modules["dm_control"]
    for name in ("ray.rllib", "ray._common.deprecation"):
        logging.getLogger(name).setLevel(logging.ERROR)


@contextlib.contextmanager
def ray_running(processes: int) -> Iterator[None]:
    """Connect to the job's Ray cluster, or else run a private one for the time of the block."""
    import ray

    if ray.is_initialized():
        yield
    elif is_on_cluster():
        join_cluster()
        yield
    else:
        try:
            _start_private_ray(processes)
            yield
        finally:
            ray.shutdown()


def _start_private_ray(processes: int) -> None:
    import ray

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
