"""Running the pipeline flow in this process, with as little waiting as possible."""

import contextlib
import gc
import logging
import os
import signal
from collections.abc import Iterator

from rollyard.core.errors import Interrupted, RollyardError
from rollyard.core.libraries import importing
from rollyard.flows import temporary_server
from rollyard.tasks import interrupts
from rollyard.tasks.runs.admission import Plan
from rollyard.tasks.runs.shipping import Ticket

logger = logging.getLogger(__name__)


def launch(plan: Plan) -> None:
    if not os.environ.get("PREFECT_API_URL") and not plan.placements:
        temporary_server.start()  # on one core, while the imports below take the other
    with interrupts.deferred(), contextlib.ExitStack() as stack:
        stack.callback(gc.unfreeze)
        with importing():
            from rollyard.flows import server
            from rollyard.flows.claims import claim_with_pools, ready_bundle

            if server.has_own_server():
                temporary_server.stop()
                server.require_answer()
            bundle = ready_bundle(plan)
            interrupts.raise_if_pending()
            if plan.trains_here:
                plan.config.agent.preload()
        stack.enter_context(server.connection())
        stack.enter_context(_prefect_kept_off_the_terminal())
        interrupts.raise_if_pending()
        _run_flow(plan, claim_with_pools(plan, bundle))


def _run_flow(plan: Plan, ticket: Ticket) -> None:
    import httpx
    from prefect import flow
    from prefect.exceptions import Abort, ObjectNotFound, TerminationSignal

    from rollyard.flows.endings import state_for
    from rollyard.flows.pipeline import conduct

    endings: list[Exception | None] = []

    @flow(name="rollyard", flow_run_name=ticket["run"], persist_result=False)
    def pipeline(ticket: Ticket) -> object:
        """Train a policy, keep its best snapshot, and score that on fresh episodes."""
        try:
            conduct(ticket)
        except Exception as error:
            endings.append(error)
            return state_for(error)
        endings.append(None)
        return None

    try:
        state = pipeline(ticket, return_state=True)
        if not endings:
            raise RollyardError(f"Prefect did not run the flow: {state.message}")
    except TerminationSignal:  # it came before the job had taken the signals back
        raise Interrupted(signal.SIGTERM) from None
    except (httpx.HTTPError, ObjectNotFound, Abort):
        if not endings:
            raise
        logger.warning("Prefect's server could not be told how %s ended.", plan.run.name)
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
