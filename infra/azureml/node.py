"""The program on each node of an AzureML job. Rank 0 heads a Ray cluster and runs the flow run."""

import argparse
import contextlib
import ipaddress
import logging
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rollyard.core.errors import InputError, Interrupted, LostError, RollyardError
from rollyard.core.libraries import require_extra
from rollyard.core.ray_cluster import ON_CLUSTER, keeping_sigterm

_SILENCE_SECONDS = 60
FAILED = "Node failed: "
REFUSED = "Node refused: "
"""The worker looks for lines that begin so in each node's log."""


@dataclass(frozen=True)
class Node:
    """One machine's part in the job's Ray cluster."""

    rank: int
    head: str
    port: int

    @classmethod
    def from_environment(cls) -> Self:
        """Reads the variables of AzureML's PyTorch distribution, and hides them from Torch."""
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)
        try:
            rank, head, port = map(os.environ.pop, ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT"))
        except KeyError as error:
            raise InputError(f"{error} is not set. Only an AzureML job can run this.") from None
        return cls(int(rank), head, int(port))

    @property
    def address(self) -> str:
        return f"{self.head}:{self.port}"

    @contextlib.contextmanager
    def running_ray(self, deadline: float) -> Iterator[None]:
        """Runs Ray in its own session, so that it outlives a signal while the step saves."""
        options = [f"--node-name={_node_name(self.rank)}", "--dashboard-agent-listen-port=0"]
        if self.rank:
            options += [f"--address={self.address}"]
        else:
            options += ["--head", f"--port={self.port}", "--include-dashboard=false"]
            with contextlib.suppress(ValueError):  # on its own host, a name may mean loopback
                options += [f"--node-ip-address={ipaddress.ip_address(self.head)}"]
        starter = subprocess.Popen(
            [sys.executable, "-m", "ray.scripts.scripts", "start", *options],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # advice for a terminal
            start_new_session=True,
        )
        try:
            # Until it is reaped, no other process can be given its group's id.
            unreaped = os.WEXITED | os.WNOHANG | os.WNOWAIT
            while not (end := os.waitid(os.P_PID, starter.pid, unreaped)):
                _sleep_or_time_out(
                    deadline, f"Ray did not start on node {self.rank} in time (join_seconds)."
                )
            if end.si_status:
                raise LostError(f"Ray failed to start on node {self.rank}. Its log says why.")
            yield
        finally:
            os.killpg(starter.pid, signal.SIGKILL)
            starter.wait()

    def await_others(self, nodes: int, deadline: float) -> None:
        import ray

        with keeping_sigterm():
            ray.init(self.address, logging_level=logging.ERROR, log_to_driver=False)
        try:
            while True:
                alive = {node["NodeName"] for node in ray.nodes() if node["Alive"]}
                if not (absent := [str(r) for r in range(nodes) if _node_name(r) not in alive]):
                    return
                _sleep_or_time_out(
                    deadline,
                    f"Only {nodes - len(absent)} of {nodes} nodes joined in time (join_seconds). "
                    f"Missing: node {', '.join(absent)}.",
                )
        finally:
            ray.shutdown()

    def await_head(self, deadline: float) -> None:
        while not self._is_head_up():
            _sleep_or_time_out(
                deadline,
                f"Node {self.rank} could not reach the head at {self.address} in time "
                "(join_seconds).",
            )

    def await_end_of_head(self) -> None:
        heard = time.monotonic()
        while (is_up := self._is_head_up()) is not False:
            heard = time.monotonic() if is_up else heard
            deadline = heard + _SILENCE_SECONDS
            _sleep_or_time_out(deadline, f"Node {self.rank} no longer hears the head.")

    def _is_head_up(self) -> bool | None:
        """Whether the head's port is open, or None if there is no answer either way."""
        try:
            socket.create_connection((self.head, self.port), timeout=5).close()
        except ConnectionRefusedError:
            return False
        except OSError:
            return None
        return True


def _node_name(rank: int) -> str:
    return f"node-{rank}"


def _sleep_or_time_out(deadline: float, message: str) -> None:
    if time.monotonic() > deadline:
        raise LostError(message)
    time.sleep(0.5)


def read_secrets(url: str, names: dict[str, str], identity: str) -> dict[str, str]:
    """Reads each variable's secret from Key Vault, as the node's managed identity."""
    require_extra("azureml", "The job's image", "azure", "azure.identity", "azure.keyvault")
    from azure.core.exceptions import AzureError, ClientAuthenticationError
    from azure.identity import ManagedIdentityCredential
    from azure.keyvault.secrets import SecretClient

    client_id = identity or os.environ.get("DEFAULT_IDENTITY_CLIENT_ID")
    vault = SecretClient(url, ManagedIdentityCredential(client_id=client_id), retry_status=10)
    values = {}
    for variable, name in names.items():
        try:
            values[variable] = vault.get_secret(name).value or ""
        except AzureError as error:
            status, said = getattr(error, "status_code", None), " ".join(str(error).split())
            if status == 404:
                raise InputError(
                    f"{url} has no secret {name}, for {variable}. Add it, or give another name "
                    "in the pool's `secrets`."
                ) from None
            if status == 403 or isinstance(error, ClientAuthenticationError):
                raise InputError(
                    f"The compute cannot read {name} in {url}. It needs a managed identity with "
                    f"the role Key Vault Secrets User. {said}"
                ) from None
            raise LostError(f"The vault {url} does not answer. {said}") from None
    return values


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
    fit_object_store()
    require_extra("azureml", "The job's image", "ray")
    _link_inputs(dict(given.input))

    deadline = time.monotonic() + given.join_seconds
    if node.rank:
        node.await_head(deadline)
    with node.running_ray(deadline):
        if node.rank:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the head may need it to save
            print(f"Node {node.rank} has joined {node.address}.", flush=True)
            node.await_end_of_head()
            return 0
        node.await_others(given.nodes, deadline)
        print(f"The cluster at {node.address} has all {given.nodes} of its nodes.", flush=True)
        return _run(given.run, {"RAY_ADDRESS": node.address, ON_CLUSTER: "1"})


def fit_object_store() -> None:
    """Ray sizes its object store by the node's memory, and puts one that is too large on disk."""
    room = int(0.9 * shutil.disk_usage("/dev/shm").free)
    os.environ.setdefault("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", str(room))


def _link_inputs(mounts: dict[str, str]) -> None:
    """Links each mount into ~/inputs, since its own path differs from job to job."""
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
    """Runs the command in an empty directory, since Prefect and Ray copy their working one."""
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


def _interrupt(number: int, _frame: object) -> None:
    raise Interrupted(number)


if __name__ == "__main__":
    sys.exit(main())
