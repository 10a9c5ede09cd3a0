"""The Prefect server that a run talks to: the user's, or a temporary one."""

import contextlib
import functools
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx
from prefect import settings
from prefect.client.orchestration import get_client

from rollyard.core.errors import InputError, RollyardError

_START_SECONDS = 300


@dataclass(frozen=True)
class TemporaryServer:
    """Serves this process alone, from a database of its own, and ends when this process does.

    Prefect's ephemeral server would share one SQLite file among all of a user's runs, outlive a
    killed one, and start only when first needed instead of while TensorFlow loads.
    """

    url: str
    password: str
    process: "subprocess.Popen[bytes]"

    def wait(self) -> None:
        try:
            httpx.get(f"{self.url}/health", timeout=_START_SECONDS, trust_env=False)
        except httpx.HTTPError as error:
            raise RollyardError(f"Prefect's temporary server did not start: {error!r}.") from None


def has_own_server() -> bool:
    """Whether the user has named a server, by PREFECT_API_URL or in a Prefect profile."""
    url = settings.get_current_settings().api.url
    return bool(url) and url not in _temporary_urls


def begin_connecting() -> None:
    """Start the temporary server without waiting for it, or check that the user's answers."""
    if not has_own_server():
        _temporary_server(os.getpid())
        return
    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)  # unlike the health check, this needs the credentials
    except (httpx.HTTPError, httpx.InvalidURL, RuntimeError, ValueError) as error:
        url = httpx.URL(settings.get_current_settings().api.url or "").copy_with(userinfo=b"")
        raise InputError(
            f"PREFECT_API_URL: cannot use the server at {url} ({str(error).splitlines()[0]}). "
            "Start it, check its credentials, or unset the variable to run without one."
        ) from None


@contextlib.contextmanager
def connection() -> Iterator[None]:
    if has_own_server():
        yield
        return
    server = _temporary_server(os.getpid())
    server.wait()
    updates: dict[Any, Any] = {
        settings.PREFECT_API_URL: server.url,
        settings.PREFECT_API_AUTH_STRING: server.password,
        settings.PREFECT_LOGGING_TO_API_ENABLED: False,
    }
    with settings.temporary_settings(updates):
        yield


_temporary_urls: set[str] = set()


@functools.cache
def _temporary_server(_pid: int) -> TemporaryServer:
    password = f"rollyard:{secrets.token_urlsafe()}"
    # A proxy that the user has set for the outside world could not reach this server.
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = f"{bypassed},127.0.0.1" if bypassed else "127.0.0.1"
    # The socket listens from now on, so a client that comes early simply waits.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        home = str(settings.get_current_settings().home)
        program = ["-P", "-m", "rollyard.flows.temporary_server", str(listener.fileno()), home]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
        process = subprocess.Popen(
            [sys.executable, *program],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=inherited | {"PREFECT_SERVER_API_AUTH_STRING": password},
            start_new_session=True,
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
    _temporary_urls.add(url)
    return TemporaryServer(url, password, process)
