"""A real Ray cluster on loopback addresses, from `ray start`. Each node has one CPU."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil

from tests.support.pipelines import ROOT
from tests.support.sites import until

BIN = Path(sys.executable).parent
HEAD = "127.0.0.2"  # Ray takes 127.0.0.1 to mean whichever address leads to the internet


def free_port():
    with socket.create_server((HEAD, 0)) as probe:
        return probe.getsockname()[1]


class RayCluster:
    """A node's processes have its name in NODE."""

    def __init__(self, folder, variables):
        self.folder, self.nodes, self.token = folder, {}, secrets.token_hex(16)
        self.port, self.dashboard_port = free_port(), free_port()
        self.address, self.url = f"{HEAD}:{self.port}", f"http://{HEAD}:{self.dashboard_port}"
        # With this file in its home, Ray asks no cloud's metadata service where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.variables = variables | {
            "HOME": str(folder),
            "PATH": os.pathsep.join([str(BIN), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests/support/site"])),
            "RAY_AUTH_TOKEN": self.token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": self.url,
            "RAY_health_check_initial_delay_ms": "1000",
            "RAY_health_check_period_ms": "500",
        }
        self.http = httpx.Client(
            base_url=f"{self.url}/api",
            headers={"Authorization": f"Bearer {self.token}"},
            timeout=60,
            trust_env=False,
        )

    @contextlib.contextmanager
    def running(self):
        # The path of a socket must be short.
        with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as self.files:
            try:
                self._start(
                    "head",
                    HEAD,
                    *("--head", "--num-gpus=0", f"--port={self.port}", f"--temp-dir={self.files}"),
                    *(f"--dashboard-host={HEAD}", f"--dashboard-port={self.dashboard_port}"),
                    f"--ray-client-server-port={free_port()}",
                )
                yield self
            finally:
                for name in reversed(list(self.nodes)):
                    self.kill(name)

    def add(self, name, gpus=0):
        if name not in self.nodes:
            self._start(name, "127.0.0.3", f"--address={self.address}", f"--num-gpus={gpus}")

    def kill(self, name):
        """As a power cut would."""
        node = self.nodes.pop(name)
        found = {psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)}
        for end in (psutil.Process.suspend, psutil.Process.kill):  # none gets to say goodbye
            for process in found:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)
        node.wait()

    def jobs(self):
        found = self.http.get("jobs/").raise_for_status().json()
        return sorted((job for job in found if job["submission_id"]), key=lambda j: j["start_time"])

    def _start(self, name, host, *options):
        log = self.folder / f"{name}.log"
        with log.open("wb") as output:
            node = self.nodes[name] = subprocess.Popen(
                [
                    *(BIN / "ray", "start", "--block", "--num-cpus=1", *options),
                    *(f"--node-ip-address={host}", "--object-store-memory=100000000"),
                    *("--min-worker-port=0", "--max-worker-port=0"),
                    f"--dashboard-agent-listen-port={free_port()}",
                ],
                env=os.environ | self.variables | {"NODE": name, "PYTHONUNBUFFERED": "1"},
                cwd=self.folder,
                stdout=output,
                stderr=output,
            )

        def has_started():
            assert node.poll() is None, log.read_text()
            return "Ray runtime started" in log.read_text()

        until(has_started, f"the Ray node {name}")
