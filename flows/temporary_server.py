"""The program behind `TemporaryServer`: Prefect's API on an inherited socket."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import sqlite3
import sys
import tempfile
import threading
from importlib.metadata import version
from pathlib import Path


def main(descriptor: int, prefect_home: Path) -> None:
    home = Path(tempfile.mkdtemp(prefix="rollyard-prefect-"))
    threading.Thread(target=_end_with_parent, args=[home], daemon=True).start()
    os.chdir(home)  # away from any prefect.toml or .env that names the user's own database
    os.environ |= {
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
    }
    empty = prefect_home / "rollyard" / f"empty-{version('prefect')}.db"
    asyncio.run(_serve(socket.socket(fileno=descriptor), home / "prefect.db", empty))


async def _serve(listener: socket.socket, database: Path, empty: Path) -> None:
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.server.database import provide_database_interface

    # Migrating takes seconds, so an empty, migrated database is kept for the next time.
    try:
        shutil.copyfile(empty, database)
    except OSError:
        await provide_database_interface().create_db()
        with contextlib.suppress(OSError, sqlite3.Error):
            _keep_copy(database, empty)

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: object) -> None:
            """Schedulers signal every process of a job, but the run needs its server to the end."""

    app = create_app(ephemeral=True, webserver_only=True)
    await Server(uvicorn.Config(app, log_level="critical", timeout_keep_alive=3600)).serve(
        [listener]
    )


def _keep_copy(database: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=copy.parent) as folder:
        staged = Path(folder, copy.name)
        with contextlib.closing(sqlite3.connect(database)) as connection:
            connection.execute("VACUUM INTO ?", [str(staged)])
        with staged.open("rb") as file:
            os.fsync(file.fileno())
        staged.replace(copy)


def _end_with_parent(home: Path) -> None:
    os.read(0, 1)  # standard input closes when the parent ends, however it ends
    shutil.rmtree(home, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    main(int(sys.argv[1]), Path(sys.argv[2]))
