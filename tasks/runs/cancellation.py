"""Cancelling a run, and seeing it stop."""

import time

from rollyard.core.errors import Cancelled
from rollyard.tasks.records.run_state import Attempt, RunState
from rollyard.tasks.runs.lease import ended_by
from rollyard.tasks.runs.run import Run

STOP_SECONDS = 30


def cancel(run: Run) -> None:
    """Every job reads the record within seconds, saves and leaves; none can start after it."""

    def cancelled(state: RunState) -> RunState:
        if state.status == "interrupted" and state.owner:  # Prefect is about to start it again
            state = state.but(status="queued")
        return ended_by(state, Cancelled())

    run.update(cancelled)


def await_stop(run: Run, seconds: float = STOP_SECONDS) -> list[Attempt]:
    """Returns the processes that have not confirmed in time."""
    deadline = time.monotonic() + seconds
    while True:
        run.log.refresh()
        present = [attempt for attempt in run.state.attempts if attempt.may_be_alive()]
        if run.state.status != "cancelled":
            return []
        if not present or time.monotonic() > deadline:
            return present
        time.sleep(0.25)
