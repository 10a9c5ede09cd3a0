"""A group's folder in a store: which runs belong to it, and who looks after them.

How far each has come is in that run's own log, and nowhere else.
"""

import functools
from dataclasses import dataclass
from typing import Any, Self

from rollyard.core.errors import DamagedError, InputError, Revoked
from rollyard.infra.stores import Store
from rollyard.tasks.records.log import AppendLog, slot_key
from rollyard.tasks.records.record import Part
from rollyard.tasks.runs.lease import Attempt, Leased, LeasedState
from rollyard.tasks.runs.names import GROUPS, Generations, Names
from rollyard.tasks.runs.run import Run


class Member(Part):
    folder: str
    """Its run's, in the store."""
    seed: int
    overrides: dict[str, Any]
    """Its recipe: the values that the sweep gives it, by dotted key."""


class GroupState(LeasedState):
    """One entry of a group's log. `config` is as it was given, with `sweep` and all seeds."""

    members: list[Member]
    owner: str
    """The members are queued under this name, so that a cancelled member does not start."""

    def redefine(self, config: dict[str, Any], members: list[Member]) -> Self:
        return self.but(config=config, members=members, error=None, bad_input=False)

    def take_up(self, parent: Attempt, owner: str) -> Self:
        """Start the parent of a group that was handed over, or whose parent has to start again."""
        if self.owner != owner:
            raise Revoked
        return self.claim(parent, owner).but(error=None)

    def leave(self, attempt: str, error: BaseException | None) -> Self:
        """A parent that leaves without an error has completed the group."""
        state = super().leave(attempt, error)
        return state.but(status="completed") if state.is_live else state


@dataclass
class Group(Leased[GroupState]):
    store: Store
    name: str
    folder: Store

    @functools.cached_property
    def log(self) -> AppendLog[GroupState]:
        return AppendLog(self.folder / "log", GroupState)

    @property
    def state(self) -> GroupState:
        if self.log.head is None:
            self.log.refresh()
        if self.log.head is None:
            raise DamagedError(f"{self.folder.uri}/log is damaged: it has no valid entry.")
        return self.log.head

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
