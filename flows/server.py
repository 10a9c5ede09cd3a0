"""The Prefect server that a run talks to: the user's, or a temporary one."""

import contextlib
import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import httpx
from prefect import settings
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.context import SettingsContext, get_settings_context
from prefect.events.worker import EventsWorker

from rollyard.core.errors import InputError, LostError, RollyardError
from rollyard.flows import temporary_server
from rollyard.tasks.records.manifests import REPORT_FILE

VIEWER = "/rollyard/file"
"""The path of the viewer that `server_setup/serve.py` adds, and of its files below the API."""
HEARTBEAT = 30
"""Seconds, and the least that Prefect allows. The automation for dead runs counts on it."""
_IMPATIENCE: dict[Any, Any] = {settings.PREFECT_CLIENT_MAX_RETRIES: 1}
"""One retry, for a user's own server on SQLite: it answers 503 when two writes meet."""
_HEARTBEATS: dict[Any, Any] = {settings.PREFECT_FLOWS_HEARTBEAT_FREQUENCY: HEARTBEAT}
_DATABASE_IS_AWAY = 500  # from `prefect server start` while PostgreSQL restarts
_START_SECONDS = 300
_ANSWER_SECONDS = 10
_is_temporary = ContextVar("is_temporary", default=False)
_runs_at_once = ContextVar("runs_at_once", default=1)


class _ImpatientClient(SyncPrefectClient):
    """A client that retries once. Prefect looks that number up in its settings at each request."""

    @functools.cached_property
    def _impatience(self) -> SettingsContext:
        context = get_settings_context()
        changed = context.settings.copy_with_update(_IMPATIENCE)
        return SettingsContext(profile=context.profile, settings=changed)

    def request(self, *arguments: Any, **options: Any) -> httpx.Response:
        with self._impatience.model_copy():
            return super().request(*arguments, **options)


def has_own_server() -> bool:
    """Whether the user has named a server, by PREFECT_API_URL or in a Prefect profile."""
    return bool(settings.get_current_settings().api.url) and not _is_temporary.get()


def media_type(uri: str) -> str | None:
    """The type of a report or a video. A store's other files are not offered to a browser."""
    if uri.endswith(f"/{REPORT_FILE}"):
        return "text/html; charset=utf-8"
    return "video/mp4" if uri.endswith(".mp4") else None


def require_answer() -> None:
    """Raises InputError unless the user's own server answers."""
    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)  # unlike the health check, this needs the credentials
    except (httpx.HTTPError, httpx.InvalidURL, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"PREFECT_API_URL: cannot use the server that it names ({cause}). "
            "Start it, check its credentials, or unset the variable to run without one."
        ) from None


def impatient_client() -> SyncPrefectClient:
    """Returns a client for polling, which fails fast. The flow's own retries for a minute."""
    api = settings.get_current_settings().api
    return _ImpatientClient(
        str(api.url),
        auth_string=api.auth_string.get_secret_value() if api.auth_string else None,
        api_key=api.key.get_secret_value() if api.key else None,
        httpx_settings={"timeout": _ANSWER_SECONDS},
    )


@contextlib.contextmanager
def naming_outages(advice: str = "") -> Iterator[None]:
    """Turns a request's failure inside into a LostError, after which a job is replaced."""
    try:
        yield
    except (httpx.HTTPError, RuntimeError) as error:
        # Prefect's check of the server's version wraps the error in one of its own.
        cause = error.__cause__ if isinstance(error, RuntimeError) else error
        if not isinstance(cause, httpx.HTTPError):
            raise
        is_answer = isinstance(cause, httpx.HTTPStatusError)
        what = str(cause).partition(" for url")[0] if is_answer else type(cause).__name__
        raise LostError(f"Prefect's server stopped answering ({what}). {advice}".strip()) from None


@contextlib.contextmanager
def connection() -> Iterator[None]:
    """Inside, Prefect's settings name the user's server, or else a temporary one."""
    if has_own_server():
        codes = {*settings.PREFECT_CLIENT_RETRY_EXTRA_CODES.value(), _DATABASE_IS_AWAY}
        patience: dict[Any, Any] = {settings.PREFECT_CLIENT_RETRY_EXTRA_CODES: codes}
        advice = "The store has all that was committed: run the same command again."
        with naming_outages(advice), settings.temporary_settings(_HEARTBEATS | patience):
            _send_events_to(settings.get_current_settings().api.url)
            yield
        return
    server = temporary_server.start()
    bypass_proxies()
    try:
        # There is no TLS to verify, and loading certificates is slow.
        httpx.get(f"{server.url}/health", timeout=_START_SECONDS, verify=False)
    except httpx.HTTPError as error:
        temporary_server.stop()
        raise RollyardError(f"Prefect's temporary server did not start: {error!r}.") from None
    updates: dict[Any, Any] = {
        settings.PREFECT_API_URL: server.url,
        settings.PREFECT_API_AUTH_STRING: server.password,
        settings.PREFECT_LOGGING_TO_API_ENABLED: False,
    }
    with sharing(is_temporary=True), settings.temporary_settings(updates):
        _send_events_to(server.url)
        yield


@functools.lru_cache(maxsize=1)
def _send_events_to(url: str | None) -> None:
    """Replaces Prefect's events worker when the server changes, as it may in a notebook.

    A process has one worker, which would go on sending task runs to the first server that it met.
    """
    with ThreadPoolExecutor(1) as thread:  # in a running event loop, the call is a coroutine
        thread.submit(EventsWorker.drain_all, timeout=0).result()


@contextlib.contextmanager
def sharing(is_temporary: bool, runs_at_once: int = 1) -> Iterator[None]:
    """Says which kind of server the settings name. A group's members use their parent's."""
    kind, count = _is_temporary.set(is_temporary), _runs_at_once.set(runs_at_once)
    try:
        yield
    finally:
        _is_temporary.reset(kind)
        _runs_at_once.reset(count)


def runs_at_once() -> int:
    """How many members of a group run together. Each polls the server that much less often."""
    return _runs_at_once.get()


def bypass_proxies() -> None:
    """Adds loopback to `no_proxy`, since a proxy could not reach a server on this machine."""
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = bypassed.split(",") if bypassed else []
    if not {"127.0.0.1", "*"} & set(hosts):
        os.environ["no_proxy"] = ",".join([*hosts, "127.0.0.1"])
