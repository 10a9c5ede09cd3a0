"""Large files pass through the temporary folder, so that memory never holds them twice."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from rollyard.core.errors import StoreError
from rollyard.infra.stores.store import Readable

if TYPE_CHECKING:
    from rollyard.core.protocols import Arrays

LARGE = 64 * 2**20
_PIECE = 2**20


@contextlib.contextmanager
def scratch_file() -> Iterator[Path]:
    with _in_scratch():
        folder = tempfile.TemporaryDirectory(prefix="rollyard-file-")
    with folder:
        yield Path(folder.name, "file")


@contextlib.contextmanager
def encoded(content: "bytes | Arrays") -> Iterator[tuple[bytes | Path, str, int]]:
    """What to write, its checksum and its size."""
    from rollyard.tasks.records import array_trees

    if isinstance(content, bytes) or sum(array.nbytes for array in content.values()) < LARGE:
        data = content if isinstance(content, bytes) else array_trees.pack_arrays(content)
        yield data, hashlib.sha256(data).hexdigest(), len(data)
        return
    with scratch_file() as path:
        with _in_scratch():
            array_trees.save_arrays(content, path)
        with path.open("rb") as file:
            checksum = drain(file)
        yield path, checksum, path.stat().st_size


def drain(source: Readable, copy: Path | None = None) -> str:
    """The checksum of all that is read."""
    checksum = hashlib.sha256()
    with copy.open("wb") if copy else contextlib.nullcontext() as sink:
        while piece := source.read(_PIECE):
            checksum.update(piece)
            if sink:
                with _in_scratch():
                    sink.write(piece)
                    sink.flush()
    return checksum.hexdigest()


@contextlib.contextmanager
def _in_scratch() -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise StoreError(
            f"A large file cannot pass through the temporary folder: {error}. Set TMPDIR to one "
            "with more room."
        ) from None
