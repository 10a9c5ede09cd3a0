"""Real servers, on loopback or where a test cluster's pods can reach them."""

import contextlib
import functools
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import httpx
import psutil
import pytest
import redis


class Server:
    def __init__(self, command, variables, health, folder, host, certificate=None):
        with socket.create_server((host, 0)) as probe:
            self.port = probe.getsockname()[1]
        self.certificate = certificate
        self.url = f"{'https' if certificate else 'http'}://{host}:{self.port}"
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
        trusted = ssl.create_default_context(cafile=self.certificate)
        for _ in range(1800):
            with contextlib.suppress(httpx.HTTPError):
                if httpx.get(self.url + self.health, trust_env=False, verify=trusted).is_success:
                    return self
            if self.process.poll() is not None:
                break
            time.sleep(0.1)
        self.stop()
        raise RuntimeError((self.folder / "server.log").read_text())

    def stop(self):
        self.process.kill()
        self.process.wait()


class Minio(Server):
    @property
    def client_variables(self):
        """The variables with which boto3 reaches this server."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": self.variables["MINIO_ROOT_USER"],
            "AWS_SECRET_ACCESS_KEY": self.variables["MINIO_ROOT_PASSWORD"],
            **({"AWS_CA_BUNDLE": str(self.certificate)} if self.certificate else {}),
        }

    def new_bucket(self, monkeypatch):
        """Points this process at the server, and returns the URI of a prefix in a new bucket."""
        for variable, value in self.client_variables.items():
            monkeypatch.setenv(variable, value)
        name = uuid.uuid4().hex
        self._client.create_bucket(Bucket=name)
        return f"s3://{name}/some/prefix"

    @functools.cached_property
    def _client(self):
        import boto3

        return boto3.Session().client("s3")


def minio(folder, host="127.0.0.1", tls=False):
    """With `tls`, it serves HTTPS under a self-signed certificate."""
    if not shutil.which("minio"):
        pytest.skip("MinIO is missing. Install micromamba, and `make test` fetches minio-server.")
    variables = {
        "MINIO_ROOT_USER": "tester",
        "MINIO_ROOT_PASSWORD": "tester-secret",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = ["minio", "server", "data", "--address", host + ":{port}", "--certs-dir", "certs"]
    certificate = self_signed(folder / "certs", host) if tls else None
    return Minio(command, variables, "/minio/health/cluster", folder, host, certificate)


def self_signed(folder, host):
    """Writes a key and its certificate for an IP address, under the names that MinIO reads."""
    folder.mkdir(parents=True)
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout private.key"
    subject = f"-subj /CN={host} -addext subjectAltName=IP:{host}"
    command = f"openssl req -x509 {key} {subject} -out public.crt"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "public.crt"


class Redis:
    """With a password. It keeps nothing, so it starts again empty."""

    password = "redis-password"

    def __init__(self, *options):
        self.options = list(map(str, options))
        if not shutil.which("redis-server"):
            pytest.skip("Redis is missing. On Debian: apt-get install redis-server")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, protocol=2)

    def start(self):
        settings = {
            "bind": "127.0.0.1",
            "port": self.port,
            "requirepass": self.password,
            "save": "",
        }
        options = [part for key, value in settings.items() for part in (f"--{key}", str(value))]
        command = ["redis-server", *options, *self.options]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            with contextlib.suppress(redis.ConnectionError):
                return self.client.ping() and self
            time.sleep(0.02)
        raise RuntimeError("redis-server did not start.")

    def stop(self):
        self.process.kill()
        self.process.wait()


class Postgres:
    """It listens only on a socket in its own folder. As root it is another user, as it must be."""

    def __init__(self):
        found = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
        if not any(found):
            pytest.skip("PostgreSQL is missing. On Debian: apt-get install postgresql")
        self.programs = Path(next(filter(None, found))).resolve().parent
        self.folder = tempfile.mkdtemp(prefix="rollyard-postgres-")  # pytest's are closed to others
        self.user = "nobody" if os.geteuid() == 0 else None
        shutil.chown(self.folder, self.user or os.geteuid())
        self.url = f"postgresql+asyncpg://prefect@/postgres?host={self.folder}"

    @contextlib.contextmanager
    def running(self):
        try:
            options = ["--username=prefect", "--encoding=UTF8", "--no-locale", "--no-sync"]
            assert self._start("initdb", *options).wait() == 0
            self.start()
            try:
                yield self
            finally:
                self.stop()
        finally:
            shutil.rmtree(self.folder)

    def start(self):
        self.process = self._start(
            "postgres", "-F", "--log_min_messages=panic", "-h", "", "-k", self.folder
        )
        ask = [self.programs / "pg_isready", "--quiet", "--host", self.folder, "--user=prefect"]
        while subprocess.run([*ask, "--dbname=postgres"]).returncode:
            assert self.process.poll() is None, "postgres did not start."
            time.sleep(0.05)

    def stop(self):
        self.process.send_signal(signal.SIGQUIT)  # at once, as in a crash
        self.process.wait()

    def _start(self, program, *options):
        command = [self.programs / program, "-D", "data", *options]
        return subprocess.Popen(command, cwd=self.folder, user=self.user, stdout=subprocess.DEVNULL)


class Mlflow(Server):
    """`mlflow server` starts the server proper as its child."""

    def send_signal(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.process.pid)
            for process in parent.children(recursive=True):
                process.send_signal(number)

    def stop(self):
        if self.process.poll() is None:
            children = psutil.Process(self.process.pid).children(recursive=True)
            self.send_signal(signal.SIGKILL)
            super().stop()
            psutil.wait_procs(children, timeout=5)


def mlflow(folder):
    """On SQLite, with its artifacts beside that. Both are still there when it starts again."""
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", "{port}"]
    command += ["--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"]
    variables = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    health = "/api/2.0/mlflow/experiments/get?experiment_id=0"
    return Mlflow(command, variables, health, folder, "127.0.0.1")


def prefect(folder, host="127.0.0.1", password=None, database=None, ui=False):
    """As `rollyard up` starts it, on SQLite, or else on the `Postgres` that is given.

    Its viewer shows the store `runs` in the folder.
    """
    program = [sys.executable, "-m", "rollyard.flows.server_setup.serve"]
    command = [*program, "--host", host, "--port", "{port}", "--ui" if ui else "--no-ui"]
    variables = {
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "ROLLYARD_STORE": str(folder / "runs"),
    }
    variables |= {"PREFECT_SERVER_API_AUTH_STRING": password} if password else {}
    variables |= {"PREFECT_SERVER_DATABASE_CONNECTION_URL": database.url} if database else {}
    return Server(command, variables, "/api/health", folder, host)
