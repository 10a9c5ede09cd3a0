"""Who may start a group's members, and how that ends. It is decided in the logs, as for a run."""

import contextlib
import time
from collections.abc import Iterator

from rollyard.core.errors import Cancelled, InputError, Revoked, RollyardError, SupersededError
from rollyard.tasks.groups.group import Group, GroupState
from rollyard.tasks.groups.group_plan import GroupPlan
from rollyard.tasks.records.run_state import Attempt, RunState
from rollyard.tasks.runs import cancellation
from rollyard.tasks.runs.lease import ended_by
from rollyard.tasks.runs.run import Run

_HANDED_OVER = "It has handed the group over."


def claim(plan: GroupPlan, owner: str, queued: bool = False) -> str:
    """Record the group's members, and take it over from whichever parent had it."""
    attempt = Attempt.new().but(ending=_HANDED_OVER if queued else None)
    entry = GroupState(
        status="queued" if queued else "running",
        attempt=attempt,
        config=plan.config,
        members=[member for member, _ in plan.members],
        owner=owner,
    )

    def take_over(before: GroupState) -> GroupState:
        if owner in before.revoked:
            raise Revoked
        return entry.but(revoked=sorted({*before.revoked, before.owner} - {owner}))

    plan.group.update(take_over, first=entry)
    return attempt.id


def take_up(group: Group, owner: str) -> str:
    """Become the parent of a group that was handed over, or whose parent has to start again."""
    attempt = Attempt.new()

    def take(state: GroupState) -> GroupState:
        if state.owner != owner or owner in state.revoked:
            raise Revoked
        return state.but(status="running", attempt=attempt, queued_as=None, error=None)

    group.update(take)
    requeue(group, owner, attempt)
    return attempt.id


def requeue(group: Group, owner: str, parent: Attempt) -> None:
    """The owner's unfinished members now wait for that process."""

    def waiting(state: RunState) -> RunState:
        if state.owner != owner or owner in state.revoked or state.status == "completed":
            return state
        return state.but(status="queued", attempt=parent.but(ending=_HANDED_OVER), error=None)

    for run in group.runs():
        run.update(waiting)


def require_going_on(group: Group, attempt: str) -> None:
    group.refresh()
    parent = group.state.attempt
    if parent.id != attempt:
        raise SupersededError(
            f"Process {parent.pid} on {parent.host} has taken {group.name} over, so this one stops."
        )
    if group.state.status == "cancelled":
        raise Cancelled


@contextlib.contextmanager
def holding(group: Group, attempt: str) -> Iterator[None]:
    """An error inside ends the group, and the members that were still waiting or at work."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(RollyardError):  # the store may be what has failed
            record_ending(group, attempt, error)
        raise


def record_ending(group: Group, attempt: str, error: Exception | None) -> None:
    def leave(state: GroupState) -> GroupState:
        if state.attempt.id != attempt:
            return state
        ending = state.attempt.ending or str(error or "It has finished.")
        return _ended(state, error).but(attempt=state.attempt.but(ending=ending))

    group.refresh()
    if error and group.state.attempt.id == attempt:
        for run in group.runs():
            abandon(run, group.state.owner, error)
    group.update(leave)


def abandon(run: Run, owner: str, error: Exception) -> None:
    """Say why a member is not at work, unless it has said so itself or is another's by now."""
    run.update(lambda state: ended_by(state, error) if state.owner == owner else state)


def cancel(group: Group) -> list[Run]:
    """Returns the runs that are cancelled. One that another command has taken over goes on."""

    def cancelled(state: GroupState) -> GroupState:
        may_return = state.status == "interrupted"  # Prefect starts a deployment's parent again
        return _ended(state.but(status="queued") if may_return else state, Cancelled())

    group.update(cancelled)
    runs = [run for run in group.runs() if run.state.owner == group.state.owner]
    for run in runs:
        if run.state.is_live or run.state.status == "interrupted":  # the button sends SIGTERM too
            cancellation.cancel(run)
    return [run for run in runs if run.state.status == "cancelled"]


def await_stop(group: Group, runs: list[Run]) -> list[Attempt]:
    """Returns the processes that have not confirmed in time."""
    deadline = time.monotonic() + cancellation.STOP_SECONDS
    present = [a for run in runs for a in cancellation.await_stop(run, deadline - time.monotonic())]
    while group.state.status == "cancelled" and group.state.attempt.may_be_alive():
        if time.monotonic() > deadline:
            return [*present, group.state.attempt]
        time.sleep(0.25)
        group.refresh()
    return present


def _ended(state: GroupState, error: Exception | None) -> GroupState:
    """The first ending stands."""
    if not state.is_live:
        return state
    if error is None:
        return state.but(status="completed")
    return state.but(
        status=error.status if isinstance(error, RollyardError) else "failed",
        error=str(error),
        bad_input=isinstance(error, InputError),
        revoked=state.revoked + [state.owner] * isinstance(error, Cancelled),
    )
