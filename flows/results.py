"""Prefect's result storage, inside a run's own folder."""

import asyncio
from typing import Self

from prefect.exceptions import ObjectAlreadyExists
from prefect.filesystems import WritableFileSystem
from pydantic import Field, PrivateAttr

from rollyard.infra.stores import Store, open_store
from rollyard.tasks.records.commits import digest


def block_name(folder: Store) -> str:
    return f"rollyard-{digest(folder.uri)[:16]}"


class RollyardStore(WritableFileSystem):
    """A folder in a Rollyard store. It holds no credentials: each process uses its own."""

    _block_type_name = "Rollyard Store"

    uri: str = Field(description="A directory, or s3://bucket/prefix.")
    _folder: Store | None = PrivateAttr(None)

    @classmethod
    def saved(cls, folder: Store) -> Self:
        """Returns a block for the folder, saved on the server as Prefect requires."""
        block = cls(uri=folder.uri)
        # Prefect looks for the block's type and then its schema, and creates what it misses.
        # Runs that start together on a new server race for each, and a loser need only look again.
        for may_lose in (True, True, False):
            try:
                # Beside a notebook's event loop, Prefect would otherwise return a coroutine.
                block.save(block_name(folder), overwrite=True, _sync=True)  # type: ignore[call-arg]
                break
            except ObjectAlreadyExists:
                if not may_lose:
                    raise
        block._folder = folder
        return block

    # Prefect's base class declares these as coroutines, but its engine calls them with `_sync`,
    # and looks for the `a...` methods when it wants coroutines.
    def read_path(self, path: str, _sync: bool = True) -> bytes:  # type: ignore[override]
        data = (self._folder or open_store(self.uri)).read(path)
        if data is None:
            raise ValueError(f"There is no result {path} in {self.uri}.")
        return data

    def write_path(self, path: str, content: bytes, _sync: bool = True) -> None:  # type: ignore[override]
        (self._folder or open_store(self.uri)).write(path, content)

    async def aread_path(self, path: str) -> bytes:
        return await asyncio.to_thread(self.read_path, path)

    async def awrite_path(self, path: str, content: bytes) -> None:
        await asyncio.to_thread(self.write_path, path, content)
