"""Running a flow in this process, so that errors come out as they were raised."""

import contextlib
import logging
import signal
from collections.abc import Callable, Iterator

import httpx
from prefect import flow
from prefect.exceptions import Abort, ObjectNotFound, TerminationSignal

from rollyard.core.errors import Interrupted, RollyardError
from rollyard.infra.flow_run_states import state_for
from rollyard.tasks.runs.run import RunHandle

logger = logging.getLogger(__name__)


def run_flow(handle: RunHandle, conduct: Callable[[RunHandle], None]) -> None:
    endings: list[Exception | None] = []

    @flow(name="rollyard", flow_run_name=handle["run"], persist_result=False)
    def pipeline(handle: RunHandle) -> object:
        """Train a policy, keep its best snapshot, and score that on fresh episodes."""
        try:
            conduct(handle)
        except Exception as error:
            endings.append(error)
            return state_for(error)
        endings.append(None)
        return None

    try:
        with _prefect_kept_off_the_terminal():
            state = pipeline(handle, return_state=True)
        if not endings:
            raise RollyardError(f"Prefect did not run the flow: {state.message}")
    except TerminationSignal:  # it came before the job had taken the signals back
        raise Interrupted(signal.SIGTERM) from None
    except (httpx.HTTPError, ObjectNotFound, Abort):
        if not endings:
            raise
        logger.warning("Prefect's server could not be told how %s ended.", handle["run"])
    if error := endings[0]:
        raise error


@contextlib.contextmanager
def _prefect_kept_off_the_terminal() -> Iterator[None]:
    """Its lines for each task, and its tracebacks of errors raised anyway, go only to the UI."""
    loggers = [logging.getLogger(f"prefect.{name}") for name in ("flow_runs", "task_runs")]
    before = [logger.propagate for logger in loggers]
    for logger in loggers:
        logger.propagate = False
    try:
        yield
    finally:
        for logger, propagate in zip(loggers, before, strict=True):
            logger.propagate = propagate
