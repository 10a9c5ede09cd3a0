"""Ending a deployment's flow run with a message, and no traceback."""

import functools
import logging
from collections.abc import Callable
from typing import Any, ParamSpec

from prefect.client.schemas.objects import State

from rollyard.core.errors import RollyardError
from rollyard.flows.logs import logging_to_prefect
from rollyard.infra.flow_run_states import state_for

P = ParamSpec("P")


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
