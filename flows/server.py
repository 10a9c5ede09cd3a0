"""The Prefect server that a run talks to: the user's, or a temporary one."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import httpx
from prefect import settings
from prefect.client.orchestration import get_client

from rollyard.core.errors import InputError, RollyardError
from rollyard.flows import temporary_server

_START_SECONDS = 300
_is_temporary = ContextVar("is_temporary", default=False)


def has_own_server() -> bool:
    """Whether the user has named a server, by PREFECT_API_URL or in a Prefect profile."""
    return bool(settings.get_current_settings().api.url) and not _is_temporary.get()


def require_answer() -> None:
    """Of the user's own server."""
    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)  # unlike the health check, this needs the credentials
    except (httpx.HTTPError, httpx.InvalidURL, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"PREFECT_API_URL: cannot use the server that it names ({cause}). "
            "Start it, check its credentials, or unset the variable to run without one."
        ) from None


@contextlib.contextmanager
def connection() -> Iterator[None]:
    if has_own_server():
        try:
            yield
        except httpx.HTTPError as error:
            raise RollyardError(
                f"Prefect's server stopped answering ({type(error).__name__}). The store has all "
                "that was committed: run the same command again."
            ) from None
        return
    server = temporary_server.start()
    _bypass_proxies()
    try:
        httpx.get(f"{server.url}/health", timeout=_START_SECONDS)
    except httpx.HTTPError as error:
        temporary_server.stop()
        raise RollyardError(f"Prefect's temporary server did not start: {error!r}.") from None
    updates: dict[Any, Any] = {
        settings.PREFECT_API_URL: server.url,
        settings.PREFECT_API_AUTH_STRING: server.password,
        settings.PREFECT_LOGGING_TO_API_ENABLED: False,
    }
    token = _is_temporary.set(True)
    try:
        with settings.temporary_settings(updates):
            yield
    finally:
        _is_temporary.reset(token)


def _bypass_proxies() -> None:
    """A proxy that is set for the outside world could not reach this machine's loopback."""
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = bypassed.split(",") if bypassed else []
    if not {"127.0.0.1", "*"} & set(hosts):
        os.environ["no_proxy"] = ",".join([*hosts, "127.0.0.1"])
