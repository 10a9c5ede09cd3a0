"""How far a group's member has come."""

from dataclasses import dataclass

from rollyard.tasks.jobs.progress import Progress


@dataclass(frozen=True)
class MemberProgress(Progress):
    member: str = ""
    has_left: bool = False
