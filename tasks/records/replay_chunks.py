"""A replay buffer in the store, as write-once chunks that each name the one before.

A checkpoint names only the newest chunk, so what it uploads does not grow with the buffer.
"""

from collections.abc import Callable, Iterator

from rollyard.core.protocols import Rows
from rollyard.infra.stores import Store
from rollyard.tasks.records.commits import Link, Stored, commit, load, write_files
from rollyard.tasks.records.manifests import ROWS, ReplayChunk, ReplayTail

_CHUNK_BYTES = 16 * 2**20


def save(
    run: Store, attempt: str, replay: Rows, tail: ReplayTail | None, on_chunk: Callable[[], None]
) -> ReplayTail:
    """Write the rows that were added since `tail`, and return the new tail."""
    span, newest = replay.span, tail.newest if tail else None
    unsaved = range(max(span.start, tail.stop if tail else 0), span.stop)
    for rows, arrays in replay.pieces(unsaved, _CHUNK_BYTES):
        path = f"replay/{rows.stop:012d}-{attempt}"
        files = write_files(run / path, {ROWS: arrays})
        chunk = ReplayChunk(files=files, start=rows.start, stop=rows.stop, previous=newest)
        newest = Link(path=path, sha256=commit(run / path, chunk).sha256)
        on_chunk()
    return ReplayTail(start=span.start, stop=span.stop, newest=newest)


def chunks(run: Store, tail: ReplayTail | None, since: int = 0) -> Iterator[Stored[ReplayChunk]]:
    """Yield a checkpoint's chunks, newest first, as far back as the row `since`."""
    if tail is None:
        return
    link, missing = tail.newest, tail.stop
    while link and missing > max(tail.start, since):
        chunk = load(run / link.path, ReplayChunk, link.sha256)
        yield chunk
        link, missing = chunk.manifest.previous, chunk.manifest.start


def restore(
    run: Store, replay: Rows, tail: ReplayTail | None, on_chunk: Callable[[], None]
) -> None:
    for chunk in chunks(run, tail):
        rows = range(chunk.manifest.start, chunk.manifest.stop)
        replay.restore(rows, chunk.arrays(ROWS))
        on_chunk()


def remove_before(run: Store, row: int) -> None:
    """Remove the chunks that end before `row`. A chunk's name starts with its `stop`."""
    for name in (run / "replay").names():
        if name[:12].isdecimal() and int(name[:12]) <= row:
            run.delete(f"replay/{name}")
