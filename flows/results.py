"""Prefect's result storage, inside a run's own folder."""

import asyncio

from prefect.filesystems import WritableFileSystem
from pydantic import Field

from rollyard.infra.stores import open_store


class RollyardStore(WritableFileSystem):
    """A folder in a Rollyard store. It holds no credentials: each process uses its own."""

    _block_type_name = "Rollyard Store"

    uri: str = Field(description="A directory, or s3://bucket/prefix.")

    async def read_path(self, path: str) -> bytes:
        data = await asyncio.to_thread(open_store(self.uri).read, path)
        if data is None:
            raise ValueError(f"There is no result {path} in {self.uri}.")
        return data

    async def write_path(self, path: str, content: bytes) -> None:
        await asyncio.to_thread(open_store(self.uri).write, path, content)
