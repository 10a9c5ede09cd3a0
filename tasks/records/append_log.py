"""The append-only log that holds the state of a run, a group or a model.

A log is a folder of numbered records. Each slot is written once, by the first writer to create
it, and that is the only locking. Every record holds the whole state, so the newest is enough.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from rollyard.core.errors import DamagedError, StoreError
from rollyard.infra.stores import Store
from rollyard.tasks.records.commits import FORMAT, Record, now

logger = logging.getLogger(__name__)
R = TypeVar("R", bound=Record)
_MOST_CONFLICTS = 1000  # several times as many as a run can have jobs
_FEW_SLOTS = 100  # these are listed sooner than searched


def slot_key(slot: int) -> str:
    return f"{slot:08d}.json"


def _slots_in(names: list[str]) -> list[int]:
    stems = (name.removesuffix(".json") for name in names if name.endswith(".json"))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


class AppendLog(Generic[R]):
    """A log of records, whose newest is `head`.

    If the newest record is damaged, `head` is the one before it. A `strict` log raises instead.
    """

    def __init__(self, folder: Store, kind: type[R], strict: bool = False) -> None:
        self.folder, self._kind, self._strict = folder, kind, strict
        self.length = 0
        """The number of the first free slot, as of the last refresh."""
        self.head: R | None = None
        for slot in self._newest_first():
            self.length = max(self.length, slot + 1)
            if self._adopt(slot, self.folder.read(slot_key(slot)) or b""):
                break

    def slots(self) -> list[int]:
        """Return the numbers of the slots that are taken, in ascending order."""
        return _slots_in(self.folder.names())

    def read(self, slot: int) -> R:
        return self._decode(slot, self.folder.read(slot_key(slot)) or b"")

    def refresh(self) -> None:
        """Read what other writers have appended."""
        slot = self.length  # counted apart, or two threads that read one slot would skip the next
        while (data := self.folder.read(slot_key(slot))) is not None:
            self._adopt(slot, data)
            self.length = slot = slot + 1

    def append(self, record: R) -> bool:
        """Write the record to the next slot. Returns False if another writer took it first."""
        record, slot = record.but(time=now(), format=FORMAT), self.length
        if not self.folder.create(slot_key(slot), record.encode()):
            return False
        self.head, self.length = record, slot + 1
        return True

    def update(self, next_record: Callable[[], R | None]) -> None:
        """Refresh the log and append `next_record()` unless that is None. Retry on a conflict."""
        for _ in range(_MOST_CONFLICTS):
            self.refresh()
            record = next_record()
            if record is None or self.append(record):
                return
        raise StoreError(f"Cannot commit to {self.folder.uri}: other processes keep coming first.")

    def _newest_first(self) -> Iterator[int]:
        """Yield the slots that are taken. Of a long log, only the end is listed at first."""
        names, start = self.folder.names_after("", _FEW_SLOTS), 0
        if len(names) == _FEW_SLOTS:
            start = self._slot_near_the_end()
            names = self.folder.names_after(f"{start:08d}")
        yield from reversed(_slots_in(names))
        if start:
            yield from (slot for slot in reversed(self.slots()) if slot < start)

    def _slot_near_the_end(self) -> int:
        """Search with doubling and then halving strides. A missing slot only ends that sooner."""
        slot, stride = 0, _FEW_SLOTS
        while self.folder.read(slot_key(slot + stride)) is not None:
            slot, stride = slot + stride, 2 * stride
        while (stride := stride // 2) >= _FEW_SLOTS:
            slot += stride if self.folder.read(slot_key(slot + stride)) is not None else 0
        return slot

    def _adopt(self, slot: int, data: bytes) -> bool:
        try:
            self.head = self._decode(slot, data)
        except DamagedError as error:
            if self._strict:
                raise
            logger.warning("%s Falling back to the entry before.", error)
            return False
        return True

    def _decode(self, slot: int, data: bytes) -> R:
        return self._kind.decode(data, f"{self.folder.uri}/{slot_key(slot)}")
