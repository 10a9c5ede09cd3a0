"""A Prefect server for one process alone: starting it, and the program that it runs.

Prefect's ephemeral server would share one SQLite file among all of a user's runs, outlive a
killed one, and start only when first needed instead of while TensorFlow loads. This module
imports Prefect only in the subprocess, so that starting need not wait even for that.
"""

import asyncio
import functools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass

from rollyard.core.libraries import importing


@dataclass(frozen=True)
class TemporaryServer:
    url: str
    password: str
    process: "subprocess.Popen[bytes]"


@functools.cache
def start() -> TemporaryServer:
    """Starts the server without waiting. Its socket listens already, so an early client waits."""
    password = f"rollyard:{secrets.token_urlsafe()}"
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=inherited | {"PREFECT_SERVER_API_AUTH_STRING": password},
            start_new_session=True,
        )
        port = listener.getsockname()[1]
    return TemporaryServer(f"http://127.0.0.1:{port}/api", password, process)


def stop() -> None:
    """Ends the server early, to free its memory. It ends with this process in any case."""
    if start.cache_info().currsize:
        start().process.communicate(b"\n")  # a forked child may hold the pipe open
        start.cache_clear()


def _main(descriptor: int) -> None:
    # Schedulers signal every process of a job, but the run needs its server to the end.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    home = tempfile.mkdtemp(prefix="rollyard-prefect-")
    threading.Thread(target=_end_with_parent, args=[home], daemon=True).start()
    os.chdir(home)  # away from any prefect.toml or .env that names the user's own database
    os.environ |= {
        "PREFECT_HOME": home,
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        # The memo would import every integration, even though no block is registered.
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
        "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
    }
    asyncio.run(_serve(socket.socket(fileno=descriptor)))


async def _serve(listener: socket.socket) -> None:
    with importing():
        import httpx
        import uvicorn
        from prefect.server.api.server import create_app

        from rollyard.flows import database

        database.serialize_transactions()
        await database.create_tables()
        app = create_app(ephemeral=True, webserver_only=True)
        # FastAPI prepares its routes at the first request. Let that be while the run still imports.
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            name, _, password = os.environ["PREFECT_SERVER_API_AUTH_STRING"].partition(":")
            await client.get("http://localhost/api/admin/version", auth=(name, password))

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: object) -> None:
            """Ignores the signal. Uvicorn would otherwise stop at SIGTERM."""

    config = uvicorn.Config(app, log_level="critical", timeout_keep_alive=3600)
    await Server(config).serve([listener])


def _end_with_parent(home: str) -> None:
    os.read(0, 1)  # standard input closes when the parent ends, however it ends
    shutil.rmtree(home, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
