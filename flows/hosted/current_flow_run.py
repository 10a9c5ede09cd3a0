"""A parent's own flow run."""

import contextlib
from collections.abc import Iterator

from prefect import states
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import Abort

from rollyard.core.errors import Cancelled, Interrupted
from rollyard.infra.flow_run_states import is_cancelled
from rollyard.tasks.jobs import signals


def current() -> FlowRun:
    context = FlowRunContext.get()
    assert context and context.flow_run
    return context.flow_run


def owner() -> str:
    """What it is known by in a log. A detached command has chosen that before it existed."""
    return current().idempotency_key or str(current().id)


def rename(name: str) -> None:
    with get_client(sync_client=True) as client:
        client.set_flow_run_name(current().id, name)


@contextlib.contextmanager
def rescheduled_by_a_signal() -> Iterator[None]:
    """Inside, a signal waits until the work is saved. The pool then starts the flow run again."""
    try:
        with signals.deferred():
            yield
            signals.raise_if_pending()
    except Cancelled:
        raise
    except Interrupted as error:
        message = f"{error} It resumes where it has saved."
        with get_client(sync_client=True) as client:
            if is_cancelled(client.read_flow_run(current().id).state):  # the worker has signalled
                raise Cancelled from None
            client.set_flow_run_state(current().id, states.AwaitingRetry(message=message))
        # A flow that returned this state would exit with 1, which its worker reports as a crash.
        raise Abort from None
