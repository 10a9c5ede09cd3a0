"""How Rollyard's errors cross Prefect: as a flow run's state, with a message and no traceback."""

import functools
import logging
from collections.abc import Callable
from typing import Any, ParamSpec

from prefect import states
from prefect.client.schemas.objects import State

from rollyard.core.errors import REFUSED, Cancelled, InputError, RollyardError, may_pass
from rollyard.flows.logs import logging_to_prefect

P = ParamSpec("P")


def state_for(error: Exception) -> State[Any]:
    message = str(error) if isinstance(error, RollyardError) else repr(error)
    if isinstance(error, Cancelled):
        return states.Cancelled(message=message)
    if may_pass(error):
        return states.Crashed(message=message)
    return states.Failed(message=message, name=REFUSED if isinstance(error, InputError) else None)


def error_for(state: State[Any], subject: str) -> RollyardError:
    kind = InputError if state.name == REFUSED else RollyardError
    return kind(f"{subject} failed: {state.message}")


def reporting(body: Callable[P, Any]) -> Callable[P, Any]:
    """For the body of a deployment's flow, which has no terminal to report to."""

    @functools.wraps(body)
    def reported(*arguments: P.args, **options: P.kwargs) -> Any:
        logging.getLogger("rollyard").setLevel(logging.INFO)
        with logging_to_prefect():
            try:
                result = body(*arguments, **options)
            except RollyardError as error:
                result = state_for(error)
        if isinstance(result, State):  # the engine would go on to log it as a traceback
            logging.getLogger("prefect.flow_runs").addFilter(lambda record: not record.exc_info)
        return result

    return reported
