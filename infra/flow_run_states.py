"""Translates between Rollyard's errors and Prefect's flow-run states, for flows and workers."""

from typing import Any

from prefect import states
from prefect.client.schemas.objects import State

from rollyard.core.errors import Cancelled, InputError, RollyardError, may_pass

STEP_FLOW = "rollyard-step"
"""The name of the flow of a run's jobs."""
REFUSED = "Refused"
"""The name of the state after an InputError, which is not retried."""
SUBMITTED_BY = "rollyard.parent-attempt"
"""The label of a job's flow run that names the parent's attempt which has submitted it."""


def state_for(error: Exception) -> State[Any]:
    """The state that an error ends in. A run's parent replaces a crashed job, not a failed one."""
    message = str(error) if isinstance(error, RollyardError) else repr(error)
    if isinstance(error, Cancelled):
        return states.Cancelled(message=message)
    if may_pass(error):
        return states.Crashed(message=message)
    return states.Failed(message=message, name=REFUSED if isinstance(error, InputError) else None)


def error_for(state: State[Any], subject: str) -> RollyardError:
    kind = InputError if state.name == REFUSED else RollyardError
    return kind(f"{subject} failed: {state.message}")


def is_cancelled(state: State[Any] | None) -> bool:
    return state is not None and (state.is_cancelling() or state.is_cancelled())
