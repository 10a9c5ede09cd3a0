"""A run's log: numbered entries, each created only if its slot is free.

That is all the locking there is. An attempt takes a run over by filling the next slot, and the
attempt before it finds out when it wants that slot. Every entry holds the run's whole state,
so that reading the newest is enough.
"""

import logging
import os
import socket
import uuid
from typing import Any, Literal, Self

from rollyard.core.errors import DamagedError, SupersededError
from rollyard.infra.stores import Store
from rollyard.tasks.records.record import Part, Record, now

logger = logging.getLogger(__name__)
_TAKEN_OVER = "Another process has taken this run over, so this one stops."


class Attempt(Part):
    """One try at a run, by one process."""

    id: str
    host: str
    pid: int

    @classmethod
    def new(cls) -> Self:
        return cls(id=uuid.uuid4().hex[:12], host=socket.gethostname(), pid=os.getpid())

    def is_known_dead(self) -> bool:
        if self.host != socket.gethostname():
            return False
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False


class Link(Part):
    """A committed folder of the run, and its manifest's checksum."""

    path: str
    sha256: str


class Extension(Part):
    at_step: int
    old_steps: int
    new_steps: int


class Entry(Record):
    status: Literal["running", "interrupted", "failed", "completed"]
    attempt: Attempt
    config: dict[str, Any]
    code: dict[str, str]
    inputs: dict[str, str]
    inexact: list[str]
    checkpoints: list[Link] = []
    """Those that are kept, oldest first."""
    extensions: list[Extension] = []
    rollout: Link | None = None
    stopped_by: str | None = None
    error: str | None = None


class Log:
    def __init__(self, folder: Store) -> None:
        self.folder = folder
        slots = self.slots()
        self._next = slots[-1] + 1 if slots else 0
        self.head: Entry | None = None
        for slot in reversed(slots):
            try:
                self.head = self.read(slot)
                break
            except DamagedError as error:
                logger.warning("%s Falling back to the entry before.", error)

    def slots(self) -> list[int]:
        stems = (name.removesuffix(".json") for name in self.folder.names())
        return [int(stem) for stem in stems if stem.isdecimal()]

    def read(self, slot: int) -> Entry:
        key = _key(slot)
        return Entry.decode(self.folder.read(key) or b"", f"{self.folder.uri}/{key}")

    def require_no_successor(self) -> None:
        """For what is not a commit, but must still be left to the attempt that holds the run."""
        if self.folder.read(_key(self._next)) is not None:
            raise SupersededError(_TAKEN_OVER)

    def append(self, entry: Entry) -> None:
        entry = entry.model_copy(update={"time": now()})
        if not self.folder.create(_key(self._next), entry.encode()):
            raise SupersededError(_TAKEN_OVER)
        self._next += 1
        self.head = entry


def _key(slot: int) -> str:
    return f"{slot:08d}.json"
