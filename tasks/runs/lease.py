"""Who may work on a run, and how that ends. All of it is decided in the run's log."""

import logging
import signal
from collections.abc import Callable

from rollyard.core.errors import (
    Cancelled,
    InputError,
    Interrupted,
    RollyardError,
    SupersededError,
    may_pass,
)
from rollyard.tasks.records.run_state import Attempt, RunState
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)


def require_holder(run: Run, attempt: str) -> None:
    if all(holder.id != attempt for holder in run.state.attempts):
        parent = run.state.attempt
        raise SupersededError(
            f"Process {parent.pid} on {parent.host} has taken {run.name} over, so this one stops. "
            "Their work is not mixed."
        )


def update_as(run: Run, attempt: str, change: Callable[[RunState], RunState]) -> None:
    """Commit to the log, unless the attempt has been replaced."""

    def as_holder(state: RunState) -> RunState:
        require_holder(run, attempt)
        return change(state)

    run.update(as_holder)


def require_going_on(run: Run, attempt: str) -> None:
    """Raise whatever has ended the attempt's work, in this process or in another."""
    require_holder(run, attempt)
    _raise_ending(run.state)


def claim_job(run: Run, job_id: str) -> str:
    """Become the one process that does a job, and return its attempt's id."""
    attempt = Attempt.new()

    def take(state: RunState) -> RunState:
        _raise_ending(state)
        for order in state.jobs:
            if order.id == job_id and order.attempt is None and state.is_live:
                return state.with_job(order, attempt=attempt)
        raise SupersededError(f"{run.name} no longer needs this job.")

    run.update(take)
    return attempt.id


def record_ending(run: Run, attempt: str, error: BaseException | None) -> None:
    """Say that the attempt has left. Its error ends the run, unless another job may do better."""
    reason = "It has finished." if error is None else str(error) or type(error).__name__

    def leave(state: RunState) -> RunState:
        order = state.job_of(attempt)
        if order and order.attempt:
            state = state.with_job(order, attempt=order.attempt.but(ending=reason))
            if error is None or may_pass(error):
                return state
            return ended_by(state, error, f"{order.title} failed: {reason}")
        state = state.but(attempt=state.attempt.but(ending=reason))
        return ended_by(state, error, reason) if error else state

    try:
        update_as(run, attempt, leave)
    except SupersededError as superseded:
        if error:  # being replaced explains any other error, such as a checkpoint that has gone
            raise superseded from None
    except RollyardError:
        logger.debug("The ending could not be recorded.", exc_info=True)


def ended_by(state: RunState, error: BaseException, message: str | None = None) -> RunState:
    """The first ending stands: what follows it is only its consequence."""
    if not state.is_live:
        return state
    revoked = [state.owner] if isinstance(error, Cancelled) and state.owner else []
    return state.but(
        status=error.status if isinstance(error, RollyardError) else "failed",
        error=message or str(error),
        bad_input=isinstance(error, InputError),
        revoked=state.revoked + revoked,
    )


def _raise_ending(state: RunState) -> None:
    match state.status:
        case "cancelled":
            raise Cancelled
        case "interrupted":
            raise Interrupted(signal.SIGTERM)
        case "failed":
            raise (InputError if state.bad_input else RollyardError)(state.error)
