"""Turning a cancel in Prefect into one in the store, where every job of the run sees it."""

import contextlib
from collections.abc import Iterator
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run

from rollyard.core.background import repeating
from rollyard.core.errors import Cancelled, Interrupted
from rollyard.flows.server import has_own_server, impatient_client
from rollyard.infra.flow_run_states import is_cancelled
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.runs.run import Run

_ASK_SECONDS = 5


def was_pressed(client: SyncPrefectClient, flow_run_id: UUID) -> bool:
    with contextlib.suppress(httpx.HTTPError, ObjectNotFound):
        return is_cancelled(client.read_flow_run(flow_run_id).state)
    return False


@contextlib.contextmanager
def heeding_the_button(job: Job) -> Iterator[None]:
    if not has_own_server():
        yield
        return
    flow_run_id = UUID(flow_run.get_id())
    with impatient_client() as client:

        def ask() -> None:
            if was_pressed(client, flow_run_id):
                _cancel_as(job.run.reopened(patience=0), job.attempt)

        try:
            with repeating(ask, _ASK_SECONDS, farewell=1):
                yield
        except Interrupted:  # a process worker passes the button on as a plain SIGTERM
            if was_pressed(client, flow_run_id):
                _cancel_as(job.run, job.attempt)
                raise Cancelled from None
            raise


def _cancel_as(run: Run, attempt: str) -> None:
    """A job that was replaced has its flow run cancelled too, which must not end the run."""
    run.update_as(attempt, lambda state: state.end(Cancelled()))
