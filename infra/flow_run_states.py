"""Prefect's flow-run states, for flows and workers: what errors become, and reading many."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any
from uuid import UUID

import httpx
from prefect import states
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import FlowRun, State

from rollyard.core.errors import Cancelled, InputError, RollyardError, may_pass

STEP_FLOW = "rollyard-step"
"""The name of the flow of a run's jobs."""
REFUSED = "Refused"
"""The name of the state after an InputError, which is not retried."""
SUBMITTED_BY = "rollyard.parent-attempt"
"""The label of a job's flow run that names the parent's attempt which has submitted it."""
_PAGE = 200  # the most that a server returns by default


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


def pages_of(flow_runs: Iterable[UUID]) -> Iterator[FlowRunFilter]:
    """Filters that together select these flow runs, each within one page of results."""
    ids = list(flow_runs)
    for start in range(0, len(ids), _PAGE):
        yield FlowRunFilter(id=FlowRunFilterId(any_=ids[start : start + _PAGE]))


class FlowRunWatcher:
    """Reads the flow runs of all a worker's jobs together, so more jobs make no more requests."""

    def __init__(self) -> None:
        self._asked: set[UUID] = set()
        self._found: dict[UUID, FlowRun] = {}
        self._read_at = float("-inf")
        self._reading = asyncio.Lock()

    async def read(self, client: PrefectClient, flow_run: UUID, seconds: float) -> FlowRun | None:
        """Returns the flow run as it was at most `seconds` ago. None if that is not known yet."""
        self._asked.add(flow_run)
        async with self._reading:
            if time.monotonic() - self._read_at >= seconds:
                asked, self._asked, self._found = self._asked, {flow_run}, {}
                with contextlib.suppress(httpx.HTTPError):
                    for page in pages_of(asked):
                        runs = await client.read_flow_runs(flow_run_filter=page)
                        self._found |= {run.id: run for run in runs}
                self._read_at = time.monotonic()
        return self._found.get(flow_run)
