"""`prefect server start`, with `database.py`'s setup and a viewer for the store's reports.

A link in Prefect's UI cannot lead to a file on disk, so this server serves the reports and videos
of ROLLYARD_STORE. The files are part of the API, and need its password. The viewer is a page
without content, which asks for a file with the password that the UI has signed in with.
"""

import json
import sys
from importlib import resources
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prefect import cli, settings
from prefect.server.api import server as prefect_server

from rollyard.core.errors import RollyardError
from rollyard.flows.database import serialize_transactions
from rollyard.flows.server import VIEWER, media_type
from rollyard.infra.stores import open_store

_create_app = prefect_server.create_app
_is_retryable = prefect_server.is_client_retryable_exception


def _is_worth_retrying(error: Exception) -> bool:
    """For these the server answers 503, which every client retries, and workers too.

    Prefect answers 500 when PostgreSQL resets a connection, or when its socket is missing. Those
    come as plain `OSError`s, which cannot be told from others. The server logs them all the same.
    """
    return isinstance(error, OSError) or _is_retryable(error)


def _with_viewer(*arguments: Any, **options: Any) -> FastAPI:
    app = _create_app(*arguments, **options)
    api: FastAPI = app.api_app  # type: ignore[attr-defined]
    api.add_route(VIEWER, _file, methods=["GET"])
    app.add_route(VIEWER, _viewer, methods=["GET"])
    app.routes.insert(0, app.routes.pop())  # ahead of the UI, which answers every path
    return app


def _viewer(request: Request) -> Response:
    page = (resources.files("rollyard.flows.server_setup") / "viewer.html").read_text()
    api = settings.get_current_settings().server.api.base_path or "/api"
    return HTMLResponse(page.replace("FILE_URL", json.dumps(api + VIEWER)))


def _file(request: Request) -> Response:
    store, uri = open_store(), request.query_params.get("uri", "")
    key, kind, data = store.key_of(uri), media_type(uri), None
    try:
        if key and kind:
            data = store.scan(key, lambda file: b"" if request.method == "HEAD" else file.read())
    except RollyardError as error:
        return PlainTextResponse(str(error), status_code=404)
    if data is None:
        return PlainTextResponse(f"This server's store has no report or video at {uri}.", 404)
    # Whoever can write to the store must not thereby run scripts beside the UI.
    return Response(data, media_type=kind, headers={"Content-Security-Policy": "sandbox"})


if __name__ == "__main__":
    serialize_transactions()
    prefect_server.create_app = _with_viewer
    prefect_server.is_client_retryable_exception = _is_worth_retrying  # type: ignore[assignment]
    sys.argv[1:1] = ["server", "start"]
    cli.app()
