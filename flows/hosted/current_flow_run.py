"""A parent's own flow run."""

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext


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
