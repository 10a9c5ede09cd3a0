"""Starting, cancelling and ending a group, together with the members that it has queued."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rollyard.core.errors import RollyardError, SupersededError
from rollyard.tasks.groups.group import Group, GroupState
from rollyard.tasks.groups.group_plan import GroupPlan
from rollyard.tasks.groups.group_summary import GroupFailed, causes, summarize_group
from rollyard.tasks.runs.lease import STOP_SECONDS, Attempt, new_id
from rollyard.tasks.runs.run import Run


def claim(plan: GroupPlan, owner: str, queued: bool = False) -> str:
    """Record the group's members, and take the lease from whichever parent had it."""
    log, parent, defined = plan.group.log, Attempt.new(), (plan.config, plan.listed, plan.search)
    new = GroupState(status="queued", attempt=parent, config=plan.config, members=[], owner=owner)
    log.update(lambda: (log.head or new).redefine(*defined).claim(parent, owner, queued))
    return parent.id


def take_up(group: Group, owner: str) -> str:
    """Become the parent of a group that was handed over, or whose parent has to start again."""
    parent = Attempt.new()
    group.update(lambda state: state.take_up(parent, owner))
    requeue(group, owner, parent)
    return parent.id


def requeue(group: Group, owner: str, parent: Attempt) -> None:
    """Make the owner's unfinished members wait for this parent."""
    for run in group.runs():
        run.update(lambda state: state.requeue(owner, parent))


@contextlib.contextmanager
def holding(group: Group, attempt: str) -> Iterator[None]:
    """On an error inside, end the group and its unfinished members."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(RollyardError):  # the store may be what has failed
            record_ending(group, attempt, error)
        raise


def record_ending(group: Group, attempt: str, error: Exception | None) -> None:
    """End the group and its unfinished members, unless the attempt has lost the lease."""
    if error and group.refresh().attempt.id == attempt:
        for run in group.runs():
            abandon(run, group.state.owner, error)
    with contextlib.suppress(SupersededError):
        group.update_as(attempt, lambda state: state.leave(attempt, error))


def abandon(run: Run, owner: str, error: Exception) -> None:
    """Record why a member has stopped, unless it has done so itself or has a new owner."""
    run.update(lambda state: state.abandon(owner, error))


def cancel(group: Group, attempt: str | None = None) -> list[Run]:
    """Cancel the group, and return its cancelled runs. One that has a new owner goes on.

    A parent gives its `attempt`, and cancels nothing if another has taken the group over.
    """
    if attempt:
        group.update_as(attempt, GroupState.cancel)
    else:
        group.cancel()
    runs = [run for run in group.runs() if run.state.owner == group.state.owner]
    for run in runs:
        run.cancel()
    return [run for run in runs if run.state.status == "cancelled"]


def await_stop(group: Group, runs: list[Run]) -> list[Attempt]:
    """Wait after a cancel, and return the processes that have not left in time."""
    deadline = time.monotonic() + STOP_SECONDS
    present = [attempt for run in runs for attempt in run.await_stop(deadline - time.monotonic())]
    return present + group.await_stop(deadline - time.monotonic())


def close(group: Group, attempt: str, write_report: Callable[[Group], object]) -> None:
    """Write the report and end the group. Raises GroupFailed unless every member has completed."""
    write_report(group)
    summary = summarize_group(group)
    failure = GroupFailed(summary) if causes(summary.runs, summary.missing) else None
    record_ending(group, attempt, failure)
    if failure:  # with the verdict in its summary
        raise GroupFailed(summarize_group(group))


def settle(plan: GroupPlan, write_report: Callable[[Group], object]) -> None:
    """Close a group whose members are all complete, unless its record says so already."""
    group, members = plan.group, plan.listed
    state = None if plan.is_new else group.state
    newest = max(run_plan.run.state.time for _, run_plan in plan.members)
    if state and (state.status, state.members) == ("completed", members) and newest <= state.time:
        return
    attempt = claim(plan, new_id())
    with holding(group, attempt):
        close(group, attempt, write_report)
