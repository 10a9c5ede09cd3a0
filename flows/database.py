"""Prefect's SQLite database, set up so that requests wait for it and are not refused.

Prefect begins most transactions with BEGIN DEFERRED, reads, and then writes. If another
connection is writing at that moment, or has written since the read, SQLite fails the write at
once, whatever its busy timeout, and the server answers 503. A transaction that takes the write
lock as it begins cannot fail in that way.

This is the only module that uses Prefect's database layer, which has no public interface. That is
why pyproject.toml allows one minor release of Prefect.

As a program, this module is the `prefect` command with that setup.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from prefect.server.database import provide_database_interface
from prefect.server.database.configurations import SQLITE_BEGIN_MODE, AioSqliteConfiguration
from prefect.server.database.dependencies import set_database_config
from prefect.settings import PREFECT_API_DATABASE_CONNECTION_URL
from sqlalchemy.ext.asyncio import AsyncSession, AsyncSessionTransaction
from sqlalchemy.orm import configure_mappers
from sqlalchemy.schema import CreateIndex, CreateTable


class _SerializedSqlite(AioSqliteConfiguration):
    """Runs transactions one at a time, in order. Reads outside of one do not wait."""

    def __init__(self, connection_url: str) -> None:
        super().__init__(connection_url=connection_url)
        # SQLite's own waiting is not fair, and each waiter would hold one of the few connections.
        self._lock = asyncio.Lock()
        self._open: dict[object, AsyncSession] = {}

    @contextlib.asynccontextmanager
    async def begin_transaction(
        self, session: AsyncSession, with_for_update: bool = False
    ) -> AsyncIterator[AsyncSessionTransaction]:
        task = asyncio.current_task()
        if outer := self._open.get(task):  # it would wait for itself, so it becomes a savepoint
            if outer.in_transaction():
                session.sync_session.bind = (await outer.connection()).sync_connection
                session.sync_session.join_transaction_mode = "create_savepoint"
            async with _begin_immediate(session) as transaction:
                yield transaction
            return
        async with self._lock:
            self._open[task] = session
            try:
                async with _begin_immediate(session) as transaction:
                    yield transaction
            finally:
                del self._open[task]


@contextlib.asynccontextmanager
async def _begin_immediate(session: AsyncSession) -> AsyncIterator[AsyncSessionTransaction]:
    async with session.begin() as transaction:
        # Only for this connection: a session that is opened inside, to read, must not lock too.
        token = SQLITE_BEGIN_MODE.set("IMMEDIATE")
        try:
            await session.connection()
        finally:
            SQLITE_BEGIN_MODE.reset(token)
        yield transaction


def serialize_transactions() -> None:
    """Call this in the server's process, before it first uses its database."""
    url = PREFECT_API_DATABASE_CONNECTION_URL.value()
    if url.startswith("sqlite"):
        set_database_config(_SerializedSqlite(url))


async def create_tables() -> None:
    """Makes a new database straight from the models. Prefect's migrations would take seconds."""
    database = provide_database_interface()
    async with (await database.engine()).begin() as connection:
        for table in database.Base.metadata.tables.values():
            await connection.execute(CreateTable(table))
            for index in filter(lambda index: index.unique, table.indexes):
                await connection.execute(CreateIndex(index, if_not_exists=True))
    configure_mappers()  # now, while the run is still importing, and not at its first request


if __name__ == "__main__":
    from prefect.cli import app

    serialize_transactions()
    app()
