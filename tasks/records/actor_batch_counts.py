"""Counts of the batches that actors have sent, and that the trainer has used or discarded.

Each actor numbers its batches, and the trainer counts each number once. The trainer's counts are
part of a checkpoint, so a batch is committed exactly when what was learned from it is.
"""

import collections
from typing import Literal, TypeAlias

from rollyard.infra.stores import Store
from rollyard.tasks.records.commits import Part, Record

Cause: TypeAlias = Literal["stale", "late", "lost", "malformed", "unused"]


class BatchCounts(Part):
    """The trainer's counts up to a checkpoint."""

    seen: dict[str, int] = {}
    """For each sender, the highest batch number that has been counted."""
    committed: int = 0
    discarded: dict[Cause, int] = {}
    strays: int = 0
    """Messages that were not an actor's batch, or that repeated an earlier batch."""

    def passing(self, sender: str, number: int, cause: Cause | None) -> "BatchCounts":
        """Count a batch as committed, or as discarded for `cause`. Skipped numbers are lost."""
        discarded = collections.Counter(self.discarded)
        discarded["lost"] += number - self.seen.get(sender, 0) - 1
        discarded.update([cause] if cause else [])
        return self.but(
            seen=self.seen | {sender: number},
            committed=self.committed + (cause is None),
            discarded=dict(+discarded),
        )


class SentCount(Record):
    """The count that an asynchronous actor overwrites before each batch that it sends."""

    sent: int


class BatchTotals(Part):
    """The counts that a run's summary shows."""

    sent: int
    committed: int
    discarded: int
    causes: dict[Cause, int] = {}
    strays: int = 0


def write_sent_count(run: Store, sender: str, sent: int) -> None:
    run.write(f"tallies/{sender}.json", SentCount(sent=sent).encode())


def batch_totals(run: Store, counts: BatchCounts) -> BatchTotals:
    """Add up a checkpoint's counts. Batches that were sent after it count as `unused`."""
    folder, sent = run / "tallies", dict(counts.seen)
    for name in folder.names():
        count = SentCount.decode(folder.read(name) or b"", f"{folder.uri}/{name}")
        sent[name.removesuffix(".json")] = count.sent
    unused = sum(max(0, count - counts.seen.get(sender, 0)) for sender, count in sent.items())
    causes = collections.Counter(counts.discarded)
    causes["unused"] += unused
    return BatchTotals(
        sent=sum(sent.values()),
        committed=counts.committed,
        discarded=sum(causes.values()),
        causes=+causes,
        strays=counts.strays,
    )
