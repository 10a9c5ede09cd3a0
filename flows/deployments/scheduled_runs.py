"""The runs that a schedule starts: their names, and keeping them from overlapping.

A deployment's concurrency limit would do the latter, but its lease lives in the server's memory,
and Prefect kills a flow whose lease a restart has lost.
"""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

from prefect import states
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import State

from rollyard.flows.deployments.flow_runs import current_flow_run
from rollyard.infra.stores import Store
from rollyard.tasks.records.commits import now
from rollyard.tasks.records.heartbeats import read_heartbeat
from rollyard.tasks.runs.lookup import RunIndex

# A firing that is older than this counts as alive only while it has a heartbeat.
_STARTING = timedelta(minutes=15)
_RECENT_RUNS = 20


def name_and_seed(prefix: str, scheduled: datetime) -> tuple[str, int]:
    time = scheduled.astimezone(UTC)
    return f"{prefix}-{time:%Y%m%d-%H%M%S}", int(f"{time:%Y%m%d%H%M%S}")


def skip_if_busy(store: Store, prefix: str, name: str) -> State[Any] | None:
    if busy := _starting_before_us() or _run_with_heartbeat(store, prefix, name):
        return states.Cancelled(name="Skipped", message=f"{busy} is still running.")
    return None


def _starting_before_us() -> str | None:
    """Names an earlier firing. Each is Running before it asks, so one of two sees the other."""
    ours = current_flow_run()
    only = FlowRunFilter.model_validate(
        {"deployment_id": {"any_": [ours.deployment_id]}, "state": {"type": {"any_": ["RUNNING"]}}}
    )
    with get_client(sync_client=True) as client:
        firings = client.read_flow_runs(flow_run_filter=only)
    model = ours.parameters.get("model")
    running = [run for run in firings if run.parameters.get("model") == model]
    since = {run.id: run.state.timestamp for run in running if run.state}
    our_start = since.get(ours.id, now())
    earlier = (run for run in running if our_start - _STARTING < since[run.id] < our_start)
    return next((run.name for run in earlier), None)


def _run_with_heartbeat(store: Store, prefix: str, name: str) -> str | None:
    """Names an earlier run that has a heartbeat. Its jobs may have outlived its flow run."""
    names = RunIndex(store)
    others = [
        other
        for other in names.starting_with(f"{prefix}-")
        if other != name and re.fullmatch(r"-\d{8}-\d{6}", other.removeprefix(prefix))
    ]
    for run in filter(None, map(names.newest, sorted(others)[-_RECENT_RUNS:])):
        for attempt in run.state.attempts if run.state.is_live else []:
            heartbeat = read_heartbeat(run.folder, attempt.id)
            silence = timedelta(seconds=run.config.jobs.silence_seconds)
            if attempt.ending is None and now() - (heartbeat or run.state).time < silence:
                return run.name
    return None
