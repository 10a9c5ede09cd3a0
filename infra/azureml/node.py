"""What every node of an AzureML job runs. Rank 0 heads a Ray cluster, and runs the flow run."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import FrameType

from rollyard.core.clusters import ON_CLUSTER
from rollyard.core.errors import InputError, Interrupted, LostError, RollyardError
from rollyard.core.libraries import require_extra
from rollyard.infra.azureml.cluster import Node
from rollyard.infra.azureml.vault import read_secrets

FAILED = "Node failed: "
REFUSED = "Node refused: "
"""The worker looks for lines that begin so in each node's log."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, required=True)
    parser.add_argument("--join-seconds", type=float, required=True)
    parser.add_argument("--vault", required=True)
    parser.add_argument("--identity", default="")
    parser.add_argument("--secret", type=_pair, action="append", default=[])
    parser.add_argument("--input", type=_pair, action="append", default=[])
    parser.add_argument("--run", type=shlex.split, required=True)
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        return _serve(parser.parse_args())
    except RollyardError as error:
        print(f"{REFUSED if isinstance(error, InputError) else FAILED}{error}", flush=True)
        return error.exit_code


def _serve(given: argparse.Namespace) -> int:
    node = Node.from_environment()
    os.environ |= read_secrets(given.vault, dict(given.secret), given.identity)
    os.environ["RAY_AUTH_MODE"] = "token"
    if os.environ["RAY_USAGE_STATS_ENABLED"] == "0":  # or Ray reports that it does not report
        os.environ.setdefault("RAY_USAGE_STATS_REPORT_URL", "")
    require_extra("azureml", "The job's image", "ray")
    _link(dict(given.input))

    deadline = time.monotonic() + given.join_seconds
    if node.rank:
        node.await_head(deadline)
    with node.running_ray(deadline):
        if node.rank:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the head may need it to save
            print(f"Node {node.rank} has joined {node.address}.", flush=True)
            node.outlast_head()
            return 0
        node.await_others(given.nodes, deadline)
        print(f"The cluster at {node.address} has all {given.nodes} of its nodes.", flush=True)
        return _run(given.run, {"RAY_ADDRESS": node.address, ON_CLUSTER: "1"})


def _link(mounts: dict[str, str]) -> None:
    """A mount's own path differs from job to job."""
    for key, mount in mounts.items():
        link = Path.home() / "inputs" / key
        try:
            link.parent.mkdir(parents=True, exist_ok=True)
            if link.is_symlink():
                link.unlink()
            link.symlink_to(Path(mount).absolute())
        except OSError as error:
            raise InputError(
                f"inputs.{key}: cannot make {link}: {error.strerror}. Set HOME in the pool's `env`."
            ) from None


def _run(command: list[str], variables: dict[str, str]) -> int:
    """In an empty directory, since Prefect and Ray each copy the one that they start in."""
    with tempfile.TemporaryDirectory(prefix="rollyard-") as empty:
        try:
            process = subprocess.Popen(command, cwd=empty, env=os.environ | variables)
        except OSError as error:
            raise InputError(f"command: cannot run {command[0]}: {error.strerror}.") from None
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda received, _: process.send_signal(received))
        status = process.wait()
    if status < 0:
        raise LostError(f"The flow run's process was ended by {signal.Signals(-status).name}.")
    return status


def _pair(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    return key, value


def _interrupt(number: int, _frame: FrameType | None) -> None:
    raise Interrupted(number)


if __name__ == "__main__":
    sys.exit(main())
