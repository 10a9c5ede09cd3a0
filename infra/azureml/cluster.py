"""One node's part in a job's Ray cluster."""

import contextlib
import ipaddress
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from rollyard.core.clusters import keeping_sigterm
from rollyard.core.errors import InputError, LostError

_SILENCE_SECONDS = 60


@dataclass(frozen=True)
class Node:
    rank: int
    head: str
    port: int

    @classmethod
    def from_environment(cls) -> Self:
        """AzureML's PyTorch distribution says who is who. Torch must not take it for its own."""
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
        """In a session of its own, so that it outlives a signal to the job while the step saves."""
        options = [f"--node-name={_name(self.rank)}", "--dashboard-agent-listen-port=0"]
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
                _pause(deadline, f"Ray did not start on node {self.rank} in time (join_seconds).")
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
                if not (absent := [str(r) for r in range(nodes) if _name(r) not in alive]):
                    return
                _pause(
                    deadline,
                    f"Only {nodes - len(absent)} of {nodes} nodes joined in time (join_seconds). "
                    f"Missing: node {', '.join(absent)}.",
                )
        finally:
            ray.shutdown()

    def await_head(self, deadline: float) -> None:
        while not self._is_head_up():
            _pause(
                deadline,
                f"Node {self.rank} could not reach the head at {self.address} in time "
                "(join_seconds).",
            )

    def outlast_head(self) -> None:
        heard = time.monotonic()
        while (is_up := self._is_head_up()) is not False:
            heard = time.monotonic() if is_up else heard
            _pause(heard + _SILENCE_SECONDS, f"Node {self.rank} no longer hears the head.")

    def _is_head_up(self) -> bool | None:
        """None, if there is no answer either way."""
        try:
            socket.create_connection((self.head, self.port), timeout=5).close()
        except ConnectionRefusedError:
            return False
        except OSError:
            return None
        return True


def _name(rank: int) -> str:
    return f"node-{rank}"


def _pause(deadline: float, complaint: str) -> None:
    if time.monotonic() > deadline:
        raise LostError(complaint)
    time.sleep(0.5)
