"""`rollyard up`: a local server, its UI and workers, which last as long as this process."""

import contextlib
import fcntl
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
from prefect import settings
from prefect.client.orchestration import get_client

from rollyard.core.errors import InputError, RollyardError
from rollyard.core.libraries import TELEMETRY
from rollyard.flows import server
from rollyard.flows.server_setup.deploy import Change, deploy
from rollyard.flows.server_setup.desired_state import DesiredState
from rollyard.flows.work_pools.requirements import lack_of_worker
from rollyard.tasks.runs.lease import STOP_SECONDS

_START_SECONDS = 300


class Program:
    """Prefect's server or a worker, as a subprocess. `arguments` are those of `python -m`."""

    def __init__(self, name: str, arguments: list[str], home: Path, env: dict[str, str]) -> None:
        self._name, self._log = name, home / f"{name}.log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                # The kernel ends it if this process is killed. Ctrl-C does not reach its session.
                ["setpriv", "--pdeathsig", "TERM", sys.executable, "-m", *arguments],
                cwd=home,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._own = psutil.Process(self._process.pid)
        self._draining: list[psutil.Process] = []

    def require_alive(self) -> None:
        if self._process.poll() is not None:
            raise RollyardError(f"The {self._name} has stopped. Its log is {self._log}.")

    def interrupt(self) -> None:
        self._process.send_signal(signal.SIGINT)
        self._draining.append(self._own)

    def drain(self) -> None:
        """Suspends a worker while its flow runs save. If told to stop, it would kill them."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.send_signal(signal.SIGSTOP)
            for process in self._own.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
                self._draining.append(process)

    def await_end(self) -> None:
        deadline = time.monotonic() + STOP_SECONDS + 10
        while any(map(_is_running, self._draining)) and time.monotonic() < deadline:
            time.sleep(0.1)
        for process in filter(_is_running, self._draining):
            process.kill()
        self._process.kill()
        self._process.wait()


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _await_ready(is_ready: Callable[[], bool], programs: list[Program]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        for program in programs:
            program.require_alive()
        with contextlib.suppress(httpx.HTTPError):
            if is_ready():
                return
        time.sleep(0.25)
    raise RollyardError(f"Prefect did not come up in {_START_SECONDS} s. See the logs in --home.")


@dataclass(frozen=True)
class LocalServer:
    url: str
    password: str
    variables_file: Path
    changes: list[Change]
    workers: list[str]
    programs: list[Program]

    def wait(self) -> None:
        """Blocks until a signal comes, or the server or a worker ends."""
        while True:
            for program in self.programs:
                program.require_alive()
            time.sleep(1)


@contextlib.contextmanager
def up(desired: DesiredState, home: Path, port: int) -> Iterator[LocalServer]:
    desired.store.probe()
    with contextlib.ExitStack() as stack:
        password = stack.enter_context(_locking(home))
        _require_free(port)
        url = f"http://127.0.0.1:{port}"
        shared = {
            "PREFECT_API_URL": f"{url}/api",
            "PREFECT_API_AUTH_STRING": password,
            "ROLLYARD_STORE": desired.store.uri,
        }
        lines = (f"export {name}={shlex.quote(value)}\n" for name, value in shared.items())
        _write_private(home / "env", "".join(lines))
        server.bypass_proxies()
        env = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")} | shared
        env |= {name: os.environ[name] for name in TELEMETRY} | {"PREFECT_HOME": str(home)}

        def start(
            programs: dict[str, list[str]], extra: dict[str, str], stop: Callable[[Program], None]
        ) -> list[Program]:
            started = [Program(k, v, home, env | extra) for k, v in programs.items()]
            for action in (Program.await_end, stop):  # undone last to first
                for program in started:
                    stack.callback(action, program)
            return started

        address = ["--host", "127.0.0.1", "--port", str(port)]
        [api] = start(
            {"server": ["rollyard.flows.server_setup.serve", *address]},
            {
                "PREFECT_SERVER_API_AUTH_STRING": password,
                "PREFECT_SERVER_UI_API_URL": "/api",
                "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
                "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            },
            Program.interrupt,
        )
        _await_ready(lambda: httpx.get(f"{url}/api/health").is_success, [api])
        updates: dict[Any, Any] = {
            settings.PREFECT_API_URL: shared["PREFECT_API_URL"],
            settings.PREFECT_API_AUTH_STRING: password,
        }
        stack.enter_context(settings.temporary_settings(updates))
        changes = deploy(desired)

        with get_client(sync_client=True) as client:
            # Pods could not reach a server on this machine's loopback.
            deployed = (client.read_work_pool(one.name) for one in changes if one.kind == "pool")
            local = [pool for pool in deployed if pool.type != "kubernetes"]
            command = ["prefect", "worker", "start", "--pool"]
            workers = start(
                {f"worker-{pool.name}": [*command, pool.name] for pool in local},
                {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_ENABLE_CANCELLATION": "true"},
                Program.drain,
            )
            _await_ready(lambda: not any(lack_of_worker(client, pool) for pool in local), workers)
        names = [pool.name for pool in local]
        yield LocalServer(url, password, home / "env", changes, names, [api, *workers])


@contextlib.contextmanager
def _locking(home: Path) -> Iterator[str]:
    """Locks the home against a second server, and yields the password that is kept there."""
    with contextlib.ExitStack() as stack:
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context((home / "lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"`rollyard up` is running in {home}. Give another --home.") from None
        except OSError as error:
            raise InputError(f"--home: cannot use {home}: {error.strerror}.") from None
        (home / ".gitignore").write_text("*\n")  # so it never travels with a project's code
        file = home / "password"
        if not file.exists() or not file.read_text().strip():
            _write_private(file, f"rollyard:{secrets.token_urlsafe(18)}\n")
        yield file.read_text().strip()


def _write_private(path: Path, text: str) -> None:
    path.touch(mode=0o600)
    path.write_text(text)


def _require_free(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(
            f"--port: cannot listen on {port}: {os.strerror(error.errno or 0)}."
        ) from None
