"""`Store`, a folder with the rules that hold in every store, and the `Backend` below it."""

import io
import logging
import random
import time
import uuid
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, Self, TypeVar

from rollyard.core.errors import InputError, StoreError

logger = logging.getLogger(__name__)
T = TypeVar("T")
Item = TypeVar("Item")
_READERS = 10  # as many as boto3 keeps connections
_MOST_RETRIES = 8
_is_reader = ContextVar("is_reader", default=False)


def at_once(read: Callable[[Item], T], items: Collection[Item]) -> list[T]:
    """Maps `read` over the items in threads, as S3 is mostly waiting. Nested calls are serial."""
    if len(items) < 2 or _is_reader.get():
        return [read(item) for item in items]
    with ThreadPoolExecutor(_READERS, initializer=_is_reader.set, initargs=(True,)) as threads:
        return list(threads.map(read, items))


class Outage(StoreError):
    """A fault that may pass, so that the same request is worth repeating."""


class Retryable(Outage):
    """A fault of one request, not of the store. It is repeated even for an impatient caller."""


class Listed(NamedTuple):
    """A file in a listing."""

    key: str
    size: int
    time: float
    """When it was written, in seconds since 1970."""


class Readable(Protocol):
    def read(self, size: int = ..., /) -> bytes: ...


class Backend(Protocol):
    """Stores whole files by key. No reader sees part of one, and a write is durable on return."""

    root: str
    """The prefix that makes a key a URI."""

    def scan(self, key: str, consume: Callable[[Readable], T]) -> T | None:
        """Passes the open file to `consume`, and returns its result, or None without a file."""

    def write(self, key: str, source: BinaryIO) -> None: ...

    def create(self, key: str, data: bytes) -> bool:
        """Writes unless the key exists. Of several racing writers, exactly one succeeds."""

    def names(self, folder: str, after: str = "", limit: int | None = None) -> list[str]:
        """Lists the folder's first `limit` names that sort after `after`."""

    def files(self, folder: str, recursive: bool) -> list[Listed]:
        """Lists files with keys relative to the folder, and the hidden ones that `names` omits."""

    def delete(self, key: str) -> None:
        """Removes a file, or a folder with all that it holds, if it exists."""

    def signed_url(self, key: str, media_type: str, seconds: int) -> str | None:
        """A URL that lets its holder read this one file for a time, if the store has such URLs."""


@dataclass(frozen=True)
class Store:
    """A folder in a store. `store / "name"` is a folder inside it."""

    backend: Backend
    path: str
    patience: float = 0
    """For how many seconds one operation is repeated during an outage."""
    on_wait: Callable[[], None] = field(default=lambda: None, compare=False)

    @property
    def uri(self) -> str:
        return self.backend.root + self.path

    @property
    def is_directory(self) -> bool:
        """Whether the store is in a file system, which another machine may not see."""
        return "://" not in self.uri

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0])

    def __truediv__(self, key: str) -> Self:
        return replace(self, path=self._inside(key))

    def key_of(self, uri: str) -> str | None:
        """The key that `uri` has here, or None if it lies elsewhere."""
        prefix = self.uri.rstrip("/") + "/"
        return uri.removeprefix(prefix) if uri.startswith(prefix) else None

    def read(self, key: str) -> bytes | None:
        return self.scan(key, lambda source: source.read())

    def scan(self, key: str, consume: Callable[[Readable], T]) -> T | None:
        """Streams a file to `consume`, which starts again after an outage."""
        return self._retrying(lambda: self.backend.scan(self._inside(key), consume))

    def write(self, key: str, data: bytes | Path) -> None:
        def send() -> None:
            with data.open("rb") if isinstance(data, Path) else io.BytesIO(data) as source:
                self.backend.write(self._inside(key), source)

        self._retrying(send)

    def create(self, key: str, data: bytes) -> bool:
        """Writes unless the key exists, and says whether it now holds `data`."""
        created = self._retrying(lambda: self.backend.create(self._inside(key), data))
        # A conflict may be with our own write, repeated because its reply was lost.
        return created or self.read(key) == data

    def names(self) -> list[str]:
        """The files and folders directly in this folder, sorted."""
        return sorted(self._retrying(lambda: self.backend.names(self.path)))

    def names_after(self, after: str, limit: int | None = None) -> list[str]:
        """A part of `names`, in a folder of files. On S3 the rest costs nothing."""
        return sorted(self._retrying(lambda: self.backend.names(self.path, after, limit)))

    def files(self, recursive: bool = True) -> list[Listed]:
        return sorted(self._retrying(lambda: self.backend.files(self.path, recursive)))

    def delete(self, key: str) -> None:
        self._retrying(lambda: self.backend.delete(self._inside(key)))

    def signed_url(self, media_type: str, seconds: int) -> str | None:
        """A URL for the file at this path. See `Backend.signed_url`."""
        return self.backend.signed_url(self.path, media_type, seconds)

    def probe(self) -> None:
        """Makes sure that the store keeps what is written, and honours create-if-absent."""
        key = f"_probe-{uuid.uuid4().hex}"
        honoured = self.create(key, b"first") and not self.create(key, b"second")
        created = self.read(key)
        self.write(key, b"third")
        written = self.read(key)
        self.delete(key)
        if not honoured:
            raise InputError(
                f"The store {self.uri} ignores If-None-Match, so two writers could mix their "
                "work. Use a server that supports conditional writes, or a directory."
            )
        if (created, written) != (b"first", b"third"):
            raise InputError(
                f"The store {self.uri} does not return the bytes that were just written to it. "
                "Check the server, and any proxy or cache in front of it."
            )

    def _inside(self, key: str) -> str:
        if "\0" in key or any(part in ("", ".", "..") for part in key.split("/")):
            raise InputError(f"The path {key!r} does not stay inside {self.uri}.")
        return f"{self.path}/{key}" if self.path else key

    def _retrying(self, operation: Callable[[], T]) -> T:
        deadline = time.monotonic() + self.patience
        delay, retries = 0.5, 0
        while True:
            try:
                return operation()
            except Outage as outage:
                if isinstance(outage, Retryable) and retries < _MOST_RETRIES:
                    retries += 1
                    # Not the global generator, which an environment may be drawing from.
                    time.sleep(random.SystemRandom().uniform(0, 0.01 * 2**retries))
                    continue
                left = deadline - time.monotonic()
                if left <= 0:
                    raise
                logger.warning("%s Trying again for another %.0f s.", outage, left)
                self.on_wait()
                time.sleep(min(delay, left))
                delay = min(2 * delay, 8)
