"""A group in a store: its members, its lease, and verifying its runs.

A member's progress is in that run's own log, and nowhere else.
"""

import functools
from dataclasses import dataclass
from typing import Any, Self

from rollyard.core.errors import DamagedError, InputError, Revoked
from rollyard.infra.stores import Store
from rollyard.tasks.groups.request import label
from rollyard.tasks.groups.trials import Search
from rollyard.tasks.records.append_log import AppendLog, slot_key
from rollyard.tasks.records.commits import Part
from rollyard.tasks.records.manifests import RunManifest
from rollyard.tasks.runs.lease import Attempt, Leased, LeasedState
from rollyard.tasks.runs.lookup import GROUPS, Generations, RunIndex
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.verification import Findings, verify


class Member(Part):
    """One run of a group."""

    folder: str
    """The name of the run's folder in the store."""
    seed: int
    overrides: dict[str, Any]
    """The member's recipe: the values that the sweep or the search gives it, by dotted key."""
    trial: int | None = None
    """In a search, the trial that has these overrides."""
    is_trial: bool = False
    """Whether this is that trial's own run, whose score was selected for and is no result."""

    @property
    def title(self) -> str:
        if self.trial is None:
            return label(self.overrides, self.seed)
        return f"trial {self.trial}" + ("" if self.is_trial else f" seed={self.seed}")


class GroupState(LeasedState):
    """One entry of a group's log. `config` is as it was given, with its `sweep` or `search`."""

    members: list[Member]
    owner: str
    """The members are queued under this name, so that a cancelled member does not start."""
    search: Search | None = None

    @property
    def was_killed(self) -> bool:
        """Whether the group is recorded as running, although its parent has died."""
        return self.status == "running" and not self.attempt.may_be_alive()

    def redefine(
        self, config: dict[str, Any], members: list[Member], search: Search | None
    ) -> Self:
        return self.but(config=config, members=members, search=search, error=None, bad_input=False)

    def next_stage(self, members: list[Member], search: Search | None) -> Self:
        return self.but(members=members, search=search)

    def take_up(self, parent: Attempt, owner: str) -> Self:
        """Start the parent of a group that was handed over, or whose parent has to start again."""
        if self.owner != owner:
            raise Revoked
        return self.claim(parent, owner).but(error=None)

    def leave(self, attempt: str, error: BaseException | None) -> Self:
        """Record that the parent has left. Without an error, that completes the group."""
        state = super().leave(attempt, error)
        return state.but(status="completed") if state.is_live else state


@dataclass
class Group(Leased[GroupState]):
    """A group's folder in a store."""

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
        """Return each member with its run, newly opened, or with the reason that it has none."""
        names = RunIndex(self.store)
        return [(member, _run_of(member, names)) for member in self.state.members]

    def runs(self) -> list[Run]:
        """Return the members' runs, also those that have failed or have not trained yet."""
        return [run for _, run in self.members() if isinstance(run, Run)]

    def compared_runs(self) -> list[Run]:
        """Return the runs whose scores are results: all but a search's trials."""
        return [run for one, run in self.members() if isinstance(run, Run) and not one.is_trial]

    def missing(self) -> dict[str, str]:
        """Return the folders of the members that have no readable run, each with the reason."""
        return {member.folder: run for member, run in self.members() if isinstance(run, str)}


def groups_of(store: Store) -> Generations[Group]:
    return Generations(store / GROUPS, functools.partial(Group, store), f"log/{slot_key(0)}")


def find_group(store: Store, name: str) -> Group | None:
    return groups_of(store).find(name)


def _run_of(member: Member, names: RunIndex) -> Run | str:
    if not (run := names.in_folder(member.folder)):
        return "Its run was never created, or has been deleted."
    try:
        run.state  # noqa: B018 (reading it is the test)
    except (DamagedError, InputError) as error:
        return str(error)
    return run


def verify_group(group: Group) -> Findings:
    """Check every member's run. A missing run is a problem, unless the group is still starting."""
    members = group.members()
    runs = [run for _, run in members if isinstance(run, Run)]
    missing = {member.folder: run for member, run in members if isinstance(run, str)}
    if _is_starting(group, runs):
        missing = {name: why for name, why in missing.items() if _is_damaged(group, name)}
    found = [verify(run) for run in runs]
    problems = [problem for findings in found for problem in findings.problems]
    problems += [f"{name}: {reason}" for name, reason in missing.items()]
    return Findings(files=sum(findings.files for findings in found), problems=problems)


def _is_starting(group: Group, runs: list[Run]) -> bool:
    """Whether no member has started. A group lists, creates and queues them all before that."""
    heads = filter(None, (run.log.head for run in runs))
    has_started = any(head.status != "queued" and head.time > group.state.time for head in heads)
    return group.state.is_live and not has_started


def _is_damaged(group: Group, name: str) -> bool:
    """Whether a member that had no readable run was created, and still has none."""
    is_created = bool({RunManifest.filename, "log"} & set((group.store / name).names()))
    return is_created and name in group.missing()
