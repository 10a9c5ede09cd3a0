"""Joining the Ray cluster that a job was started on."""

import os
from pathlib import Path

ON_CLUSTER = "ROLLYARD_ON_RAY"
"""Set, beside RAY_ADDRESS, for a job whose steps may use the whole cluster."""


def is_on_cluster() -> bool:
    return bool(os.environ.get(ON_CLUSTER))


def join_cluster() -> None:
    """Tasks and actors, on any node, then work in a copy of the working directory."""
    import ray

    if not ray.is_initialized():
        ray.init(runtime_env={"working_dir": str(Path.cwd())})
