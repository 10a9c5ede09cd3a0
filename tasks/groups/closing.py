"""A group's end, once none of its members is at work."""

from collections.abc import Callable
from typing import TypeAlias

from rollyard.infra.stores import Store
from rollyard.tasks.groups.group import Group
from rollyard.tasks.groups.group_plan import GroupPlan
from rollyard.tasks.groups.lease import claim, holding, record_ending
from rollyard.tasks.groups.summary import GroupFailed, causes, summarize_group
from rollyard.tasks.records.run_state import new_id
from rollyard.tasks.runs.run import Run

Reporter: TypeAlias = Callable[[Store, str, list[Run], dict[str, str]], object]


def close(group: Group, attempt: str, report: Reporter) -> None:
    """Write its report and its verdict. Raises GroupFailed unless every member has completed."""
    report(group.folder, group.name, group.runs(), group.missing())
    summary = summarize_group(group)
    failure = GroupFailed(summary) if causes(summary.runs, summary.missing) else None
    record_ending(group, attempt, failure)
    if failure:  # with the verdict in its summary
        raise GroupFailed(summarize_group(group))


def settle(plan: GroupPlan, report: Reporter) -> None:
    """For a group whose members have all completed, perhaps alone or in another group."""
    group, members = plan.group, [member for member, _ in plan.members]
    state = None if plan.is_new else group.state
    newest = max(its.run.state.time for _, its in plan.members)
    if state and (state.status, state.members) == ("completed", members) and newest <= state.time:
        return
    attempt = claim(plan, new_id())
    with holding(group, attempt):
        close(group, attempt, report)
