"""Prefect's server and workers as subprocesses."""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import httpx
import psutil

from rollyard.core.errors import RollyardError
from rollyard.tasks.runs.lease import STOP_SECONDS

_START_SECONDS = 300


class Program:
    """`arguments` are a module, and its command line."""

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
        """A worker that is told to stop kills its flow runs. So it is held while they save."""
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


def await_ready(is_ready: Callable[[], bool], programs: list[Program]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        for program in programs:
            program.require_alive()
        with contextlib.suppress(httpx.HTTPError):
            if is_ready():
                return
        time.sleep(0.25)
    raise RollyardError(f"Prefect did not come up in {_START_SECONDS} s. See the logs in --home.")
