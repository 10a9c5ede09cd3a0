"""A group as the parent of its members in MLflow. Each member's sender keeps it current."""

import contextlib
from collections.abc import Iterator
from datetime import datetime

from rollyard.core.errors import DamagedError, InputError
from rollyard.infra.stores import open_store
from rollyard.tasks.groups.group import Group, groups_of
from rollyard.tasks.reports.report_data import group_report
from rollyard.tasks.runs.lookup import RunIndex
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.state import RunState
from rollyard.tasks.tracking.mirror import Mirror
from rollyard.tasks.tracking.mlflow_server import MlflowServer

_ENDINGS = ("cancelled", "interrupted", "failed")


def group_of(run: Run, uri: str | None) -> Group | None:
    """Returns the group at `uri`, or else the one that last started the run."""
    store, owner = run.folder.parent, run.state.owner
    if uri:
        folder = open_store(uri)
        return Group(store, folder.name, folder)
    for group in groups_of(store).all() if owner else ():
        with contextlib.suppress(DamagedError, InputError):
            if owner in (group.state.owner, *group.state.revoked):
                return group
    return None


class GroupSync:
    def __init__(self, server: MlflowServer, group: Group) -> None:
        self._group = group
        self.mirror = Mirror(server, group.folder, group.log.read(0).time)

    def send(self, member: Run, with_files: bool) -> None:
        """Call `mirror.refresh` first, so that another member's newer status is not undone."""
        state = self._group.refresh()
        status, as_of = self._status(member)
        self.mirror.show_status(status, as_of, {})
        if with_files:
            self.mirror.upload_config(state.config)
            self.mirror.upload_report(status, as_of, lambda: group_report(self._group))

    def _status(self, member: Run) -> tuple[str, datetime]:
        """A group records its end only after its last member has left, so members infer it."""
        state, search = self._group.state, self._group.state.search
        if state.was_killed:
            return "interrupted", state.time
        if state.status != "running" or not (ended := self._ended_members(member)):
            return state.status, state.time
        statuses = {own.status for own in ended if not (search and own.diverged)}
        otherwise = "running" if search and not search.is_retesting else "completed"
        status = next((ending for ending in _ENDINGS if ending in statuses), otherwise)
        return status, max(own.time for own in ended)

    def _ended_members(self, member: Run) -> list[RunState]:
        """Returns the members' states, or none as long as one works or will start."""
        if member.state.is_live:
            return []
        is_stopping = member.state.status in ("cancelled", "interrupted")
        states = [member.state]
        for state in self._states_from_the_last():
            if state.status == "running" or (state.status == "queued" and not is_stopping):
                return []
            states.append(state)
        return states

    def _states_from_the_last(self) -> Iterator[RunState]:
        """Members start in order, so this finds a waiting one in a few requests."""
        names = RunIndex(self._group.store)
        for member in reversed(self._group.state.members):
            with contextlib.suppress(DamagedError, InputError):
                if run := names.in_folder(member.folder):
                    yield run.state
