"""Real servers, on loopback or where a test cluster's pods can reach them."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time

import httpx
import pytest
import redis


class Server:
    def __init__(self, command, variables, health, folder, host):
        with socket.create_server((host, 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://{host}:{self.port}"
        self.command = [part.format(port=self.port) for part in command]
        self.variables, self.health, self.folder = variables, health, folder

    def start(self):
        with (self.folder / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                env=os.environ | self.variables,
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )
        for _ in range(1800):
            with contextlib.suppress(httpx.HTTPError):
                if httpx.get(self.url + self.health, trust_env=False).is_success:
                    return self
            if self.process.poll() is not None:
                break
            time.sleep(0.1)
        self.stop()
        raise RuntimeError((self.folder / "server.log").read_text())

    def stop(self):
        self.process.kill()
        self.process.wait()


def minio(folder, host="127.0.0.1"):
    if not shutil.which("minio"):
        pytest.skip("MinIO is missing. Install micromamba, and `make test` fetches minio-server.")
    variables = {
        "MINIO_ROOT_USER": "tester",
        "MINIO_ROOT_PASSWORD": "tester-secret",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = ["minio", "server", "data", "--address", host + ":{port}", "--certs-dir", "certs"]
    return Server(command, variables, "/minio/health/cluster", folder, host)


class Redis:
    """With a password. It keeps nothing, so it starts again empty."""

    password = "redis-password"

    def __init__(self):
        if not shutil.which("redis-server"):
            pytest.skip("Redis is missing. On Debian: apt-get install redis-server")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        settings = {
            "bind": "127.0.0.1",
            "port": self.port,
            "requirepass": self.password,
            "save": "",
        }
        options = [part for key, value in settings.items() for part in (f"--{key}", str(value))]
        self.process = subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            with contextlib.suppress(redis.ConnectionError):
                return self.client.ping() and self
            time.sleep(0.02)
        raise RuntimeError("redis-server did not start.")

    def stop(self):
        self.process.kill()
        self.process.wait()


def prefect(folder, host="127.0.0.1", password=None):
    """As `rollyard up` starts it."""
    program = [sys.executable, "-m", "rollyard.flows.database"]
    command = [*program, "server", "start", "--host", host, "--port", "{port}", "--no-ui"]
    variables = {"PREFECT_HOME": str(folder)}
    variables |= {"PREFECT_SERVER_API_AUTH_STRING": password} if password else {}
    return Server(command, variables, "/api/health", folder, host)
