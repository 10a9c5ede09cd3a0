"""A group's folder in a store: which runs belong to it, and who looks after them.

How far each has come is in that run's own log, and nowhere else.
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import model_validator

from rollyard.core.errors import DamagedError, InputError, StoreError
from rollyard.infra.stores import Store
from rollyard.tasks.records.log import slot_key, taken_slots
from rollyard.tasks.records.record import FORMAT, Part, Record, now
from rollyard.tasks.records.run_state import Attempt, with_errors_masked
from rollyard.tasks.runs.names import GROUPS, Generations, Names
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)
_MOST_CONFLICTS = 100


class Member(Part):
    folder: str
    """Its run's, in the store."""
    seed: int
    overrides: dict[str, Any]
    """Its recipe: the values that the sweep gives it, by dotted key."""


class GroupState(Record):
    """A group's whole state. As in a run's log, the newest counts."""

    status: Literal["queued", "running", "interrupted", "cancelled", "failed", "completed"]
    attempt: Attempt
    """The parent, which starts the members."""
    config: dict[str, Any]
    """As it was given, with the `sweep` section and all seeds so far."""
    members: list[Member]
    owner: str
    """The members are queued under this name, so that one which is cancelled does not start."""
    queued_as: str | None = None
    """The flow run that is to be the parent, until it starts."""
    revoked: list[str] = []
    """Owners that were cancelled or replaced, and may not come back."""
    error: str | None = None
    bad_input: bool = False
    """Whether that error is for the user to correct."""

    _masked = model_validator(mode="before")(with_errors_masked)

    @property
    def is_live(self) -> bool:
        return self.status in ("queued", "running")


@dataclass
class Group:
    store: Store
    name: str
    folder: Store

    @functools.cached_property
    def state(self) -> GroupState:
        """As it was when first asked for, or at the last `refresh` or `update`."""
        if head := self._head()[1]:
            return head
        raise DamagedError(f"{self.folder.uri}/log is damaged: it has no valid entry.")

    def refresh(self) -> None:
        self.state = self._head()[1] or self.state

    def update(
        self, change: Callable[[GroupState], GroupState], first: GroupState | None = None
    ) -> None:
        """Append `change(state)`, or `first` to an empty log. A conflict starts that over."""
        for _ in range(_MOST_CONFLICTS):
            slot, head = self._head()
            entry = change(head) if head else first or self.state
            if entry != head:
                entry = entry.but(time=now(), format=FORMAT)
            if entry == head or (self.folder / "log").create(slot_key(slot), entry.encode()):
                self.state = entry
                return
        raise StoreError(f"Cannot commit to {self.name}: other processes keep coming first.")

    def members(self) -> list[tuple[Member, Run | str]]:
        """Each with its run as that is now, or with the reason that it has none."""
        names = Names(self.store)
        return [(member, _run_of(member, names)) for member in self.state.members]

    def runs(self) -> list[Run]:
        """Also those that have failed, or not trained yet."""
        return [run for _, run in self.members() if isinstance(run, Run)]

    def missing(self) -> dict[str, str]:
        """The other members, each with the reason."""
        return {member.folder: run for member, run in self.members() if isinstance(run, str)}

    def _head(self) -> tuple[int, GroupState | None]:
        """The first free slot, and the newest entry that can be read."""
        slots = taken_slots(log := self.folder / "log")
        free = max(slots, default=-1) + 1
        for key in map(slot_key, reversed(slots)):
            try:
                data = log.read(key) or b""
                return free, GroupState.decode(data, f"{log.uri}/{key}")
            except DamagedError as error:
                logger.warning("%s Falling back to the entry before.", error)
        return free, None


def groups_of(store: Store) -> Generations[Group]:
    return Generations(store / GROUPS, functools.partial(Group, store), f"log/{slot_key(0)}")


def find_group(store: Store, name: str) -> Group | None:
    return groups_of(store).find(name)


def _run_of(member: Member, names: Names) -> Run | str:
    if not (run := names.in_folder(member.folder)):
        return "Its run was never created, or has been deleted."
    try:
        run.state  # noqa: B018 (reading it is the test)
    except (DamagedError, InputError) as error:
        return str(error)
    return run
