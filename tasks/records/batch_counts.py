"""What became of every batch that actors have sent.

Each process numbers its batches, and the trainer passes each number once. Its ledger is part of
a checkpoint, so a batch is committed exactly when what was learned from it is.
"""

import collections
from typing import Literal, TypeAlias

from rollyard.infra.stores import Store
from rollyard.tasks.records.commits import Part, Record

Cause: TypeAlias = Literal["stale", "late", "lost", "malformed", "unused"]


class BatchCounts(Part):
    seen: dict[str, int] = {}
    """By sender, the highest number that is accounted for."""
    committed: int = 0
    discarded: dict[Cause, int] = {}
    strays: int = 0
    """Messages that were no actor's batch, or one that had come before."""

    def passing(self, sender: str, number: int, cause: Cause | None) -> "BatchCounts":
        """With the sender's batch of this number committed or discarded, and those before lost."""
        discarded = collections.Counter(self.discarded)
        discarded["lost"] += number - self.seen.get(sender, 0) - 1
        discarded.update([cause] if cause else [])
        return self.but(
            seen=self.seen | {sender: number},
            committed=self.committed + (cause is None),
            discarded=dict(+discarded),
        )


class SentCount(Record):
    """Overwritten by an asynchronous actor before each batch that it sends."""

    sent: int


class BatchTotals(Part):
    sent: int
    committed: int
    discarded: int
    causes: dict[Cause, int] = {}
    strays: int = 0


def write_sent_count(run: Store, sender: str, sent: int) -> None:
    run.write(f"tallies/{sender}.json", SentCount(sent=sent).encode())


def batch_totals(run: Store, ledger: BatchCounts) -> BatchTotals:
    """What was sent after the ledger's checkpoint is `unused`, unless a later one takes it in."""
    folder, sent = run / "tallies", dict(ledger.seen)
    for name in folder.names():
        tally = SentCount.decode(folder.read(name) or b"", f"{folder.uri}/{name}")
        sent[name.removesuffix(".json")] = tally.sent
    unused = sum(max(0, count - ledger.seen.get(sender, 0)) for sender, count in sent.items())
    causes = collections.Counter(ledger.discarded)
    causes["unused"] += unused
    return BatchTotals(
        sent=sum(sent.values()),
        committed=ledger.committed,
        discarded=sum(causes.values()),
        causes=+causes,
        strays=ledger.strays,
    )
