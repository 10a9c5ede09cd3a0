"""The store and the user's code, as a flow on a pool finds them."""

import os
from dataclasses import replace
from pathlib import Path

from rollyard.core.errors import InputError
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.records.commits import sha256

DEPLOYED_CODE = "_code"


def lasting_store(uri: str) -> Store:
    """A job's working directory is thrown away, and a volume may not have been mounted."""
    uri = uri or os.environ.get("ROLLYARD_STORE", "")
    if not uri:
        raise InputError("No store is named. Give `store`, or set ROLLYARD_STORE for the worker.")
    store = open_store(uri)
    is_there = uri.startswith(("/", "~", "file:")) and Path(store.uri).is_dir()
    if not is_there and not store.uri.startswith("s3://"):
        raise InputError(
            f"The store {uri} cannot be seen from this pool. It must be on S3, or be the "
            "absolute path of a directory that exists here."
        )
    return replace(store, patience=30)


def deployed_bundle(store: Store, code: str) -> bytes | None:
    if not code:
        return None
    bundle = (store / DEPLOYED_CODE).read(f"{code}.zip")
    if bundle is None or sha256(bundle) != code:
        raise InputError(
            f"code: {store.uri} has no folder with this checksum. Run `rollyard deploy` with this "
            "store, or clear the parameter."
        )
    return bundle
