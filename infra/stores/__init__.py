"""Stores: a directory, or a prefix in an S3 bucket.

To add a kind of store, implement `Backend` in a module here, and give it a scheme in `open_store`.
"""

import functools
import os
from pathlib import Path
from urllib.parse import unquote

from rollyard.core.errors import InputError
from rollyard.infra.stores.directory import Directory
from rollyard.infra.stores.store import Backend, Listed, Store, at_once

__all__ = ["Listed", "Store", "at_once", "open_store"]


def open_store(uri: str | os.PathLike[str] | None = None) -> Store:
    """The store at `uri`, else at `ROLLYARD_STORE`, else in `./runs`. Touches nothing yet."""
    text = os.fspath(uri or os.environ.get("ROLLYARD_STORE") or "runs")
    scheme, separator, rest = text.partition("://")
    if not separator or scheme.lower() == "file":
        path = Path(unquote(rest) if separator else text).expanduser().resolve()
        return Store(Directory(), str(path).strip("/"))
    if scheme.lower() != "s3":
        raise InputError(f"A store is a directory or s3://bucket/prefix; {scheme}:// is neither.")
    bucket, _, prefix = rest.partition("/")
    if ":" in bucket or "@" in bucket or not bucket:
        raise InputError(
            "Write an S3 store as s3://bucket/prefix. "
            "The endpoint and credentials belong in the AWS_* variables."
        )
    variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    store = Store(_bucket(bucket, variables), "")
    parts = [part for part in prefix.split("/") if part]
    return store / "/".join(parts) if parts else store


@functools.lru_cache(maxsize=8)
def _bucket(name: str, variables: frozenset[tuple[str, str]]) -> Backend:
    """A client is slow to make, so it is shared while the variables that shaped it stay."""
    from rollyard.infra.stores.s3 import Bucket

    return Bucket(name)
