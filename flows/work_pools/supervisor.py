"""The parent's supervision of its jobs on pools: it submits, watches and replaces them.

Only the parent replaces a job, so two retries of one job never run at once. One thread talks to
Prefect, and answers for a job until it has started. Another reads heartbeats in the store, so a
slow or rate-limited server cannot delay the replacement of a lost job.
"""

import collections
import contextlib
import functools
import logging
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rollyard.core.errors import Cancelled, RollyardError, StoreError, SupersededError
from rollyard.core.periodic import repeating
from rollyard.flows import server
from rollyard.flows.work_pools import requirements
from rollyard.flows.work_pools.pool_client import MOST_SUBMITTED, PoolClient, PoolFlowRun
from rollyard.infra.flow_run_states import SUBMITTED_BY, error_for, is_cancelled
from rollyard.infra.stores import at_once
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.planning.claim import claim
from rollyard.tasks.planning.run_plan import RunPlan
from rollyard.tasks.records.heartbeats import (
    HEARTBEAT_SECONDS,
    Heartbeat,
    Progress,
    SilenceTimer,
    read_heartbeat,
)
from rollyard.tasks.runs.lease import STOP_SECONDS
from rollyard.tasks.runs.run import Run, RunHandle, open_run_handle
from rollyard.tasks.runs.state import JobSpec, RunState

logger = logging.getLogger(__name__)
_POLL_SECONDS = 1.5
# Prefect also calls a job dead whose heartbeats it has missed, so those in the store decide.
_DEAD_AFTER_SECONDS = 3 * HEARTBEAT_SECONDS


@dataclass
class _WatchedJob:
    child: PoolFlowRun
    is_inherited: bool
    due_since: float | None = None
    """When this parent began to wait for the job's start."""
    has_met_outage: bool = False
    """Whether the server has failed this parent or a worker during that wait."""
    silence: SilenceTimer = field(default_factory=SilenceTimer)
    shown: list[Progress] = field(default_factory=list)

    @property
    def is_dead(self) -> bool:
        state = self.child.state
        return bool(state and state.is_final()) and self.silence.seconds >= _DEAD_AFTER_SECONDS


class Supervisor:
    """Its decisions go into the run's log, which the main thread reads."""

    def __init__(self, run: Run, attempt: str, pools: PoolClient) -> None:
        # A `Run` is for one thread.
        self._for_server, self._for_heartbeats = run.reopened(0), run.reopened(0)
        self._attempt = attempt
        self._pools = pools
        self._rules = run.config.jobs
        self._polls = 0
        self._watches: dict[str, _WatchedJob] = {}
        self._unwanted: collections.deque[str | None] = collections.deque()
        self._replaced: list[tuple[PoolFlowRun, float]] = []
        """The flow runs of lost jobs, each with the time of its replacement."""
        self._watch_new_jobs(run)
        for spec in run.state.jobs:
            if spec.attempt and spec.attempt.ending is None:
                logger.info("%s is under way: attaching to it.", spec.title)

    def poll_server(self) -> None:
        """Relays the jobs' logs, and sees to those that have not started."""
        with self._deciding(run := self._for_server):
            self._dismiss_unwanted()
            if self._polls % server.runs_at_once() == 0:
                self._pools.poll()
                self._end_replaced(STOP_SECONDS)
            self._polls += 1
            run.refresh()
            run.require_lease(self._attempt)
            self._watch_new_jobs(run)
            due = filter(run.state.is_due, run.state.jobs if run.state.is_live else ())
            self._start([spec for spec in due if self._awaits_start(spec)])

    def poll_heartbeats(self) -> None:
        """Reports the progress of the jobs that have started, and replaces the lost ones."""
        with self._deciding(run := self._for_heartbeats):
            run.refresh()
            run.require_lease(self._attempt)
            for spec, watch in self._hear_heartbeats():
                is_due = run.state.is_live and run.state.is_due(spec)
                if is_due and (cause := self._cause_of_loss(spec, watch)):
                    self._replace(run, spec, cause)

    def await_exits(self) -> None:
        """Once the run has ended, wait for every job to leave, and remove those that do not."""
        run, deadline = self._for_heartbeats, time.monotonic() + STOP_SECONDS
        run.refresh()
        if run.state.is_live or run.state.attempt.id != self._attempt:
            return  # the jobs go on, for another parent
        self._watch_new_jobs(run)
        while time.monotonic() < deadline:
            self._pools.poll()
            if not any(self._is_leaving(*started) for started in self._hear_heartbeats()):
                break
            time.sleep(min(0.5 * server.runs_at_once(), _DEAD_AFTER_SECONDS))
            run.refresh()
        self._pools.poll(all_logs=True)
        for spec in run.state.jobs:
            if not spec.attempt or spec.attempt.ending is None:
                self._unwanted.append(self._watches[spec.id].child.id)
        self._dismiss_unwanted()
        self._end_replaced(0)

    # Before a job has started

    def _awaits_start(self, spec: JobSpec) -> bool:
        """Whether a job is still to start. Raises if its flow run ends the run."""
        run, watch = self._for_server, self._watches[spec.id]
        state = watch.child.state
        if is_cancelled(state) and not watch.is_inherited:
            raise Cancelled
        if spec.attempt:
            return False
        if state and state.is_failed():  # had it started, the log would say so by now
            raise error_for(state, spec.title)
        watch.due_since = watch.due_since or time.monotonic()
        is_overdue = time.monotonic() - watch.due_since > self._rules.start_seconds
        if state and (not self._pools.is_answering or watch.child.given_up_at):
            watch.has_met_outage = True
        if self._is_lost_before_start(watch, is_overdue):
            self._replace(run, spec, self._pools.cause(watch.child))
            return False
        if is_overdue:
            raise RollyardError(
                f"{spec.title} did not start within {self._rules.start_seconds:g} s "
                f"(jobs.start_seconds). {self._pools.cause(watch.child)}"
            )
        return True

    def _is_lost_before_start(self, watch: _WatchedJob, is_overdue: bool) -> bool:
        """An outage can lose a worker's report of a crash, and its log line about that too."""
        child = watch.child
        if not (state := child.state):
            return False
        may_be_unreported = child.is_pending and watch.has_met_outage and self._pools.is_answering
        has_ended = state.is_final() or state.is_cancelling()
        return has_ended or child.is_abandoned or (is_overdue and may_be_unreported)

    def _start(self, specs: list[JobSpec]) -> None:
        """Submits the steps' jobs and one batch of actors, and records their flow runs."""
        new = [spec for spec in specs if self._watches[spec.id].child.id is None]
        actors = [spec for spec in new if spec.actor is not None][:MOST_SUBMITTED]
        for batch in filter(None, [*([spec] for spec in new if spec.steps), actors]):
            self._submit(batch)
        ids = [(spec, self._watches[spec.id].child.id) for spec in specs]

        def with_flow_runs(state: RunState) -> RunState:
            for spec, id_ in ids:
                state = state if id_ == spec.flow_run else state.submit_job(spec, id_)
            return state

        if any(id_ != spec.flow_run for spec, id_ in ids):
            self._for_server.update_as(self._attempt, with_flow_runs)

    def _submit(self, batch: list[JobSpec]) -> None:
        """Submits jobs that have the same pool and resources."""
        run, first = self._for_server, batch[0]
        children = {self._watches[spec.id].child: spec for spec in batch}
        section = getattr(run.config, first.steps[0]) if first.steps else run.config.train.actors
        variables = requirements.job_variables(section.resources)
        has_actors = any(other.actor is not None for other in run.state.jobs)
        if has_actors and (first.actor is not None or "train" in first.steps):
            by_pool = None
            with self._pools.tolerating_errors():
                by_pool = requirements.actor_variables(self._pools.prefect, run)
            if by_pool is None:
                return
            variables |= by_pool.get(first.pool, {})
        requests = {child: self._request(spec, variables) for child, spec in children.items()}
        self._pools.submit(requirements.step_deployment(first.pool), requests)
        for child, spec in children.items():
            if child.id:
                logger.info("%s is submitted.", spec.title)

    def _request(self, spec: JobSpec, variables: dict[str, Any]) -> dict[str, Any]:
        run = self._for_server
        return {
            "idempotency_key": spec.id,
            "name": f"{run.name}-{re.sub('[+ ]', '-', spec.role)}",
            "parameters": {"ticket": RunHandle(run=run.name, uri=run.folder.uri, attempt=spec.id)},
            "job_variables": variables,
            "labels": {SUBMITTED_BY: self._attempt},
        }

    # Once it has started

    def _hear_heartbeats(self) -> list[tuple[JobSpec, _WatchedJob]]:
        """Reads the heartbeats of the jobs that have started, and returns those jobs."""
        run = self._for_heartbeats
        specs = [spec for spec in run.state.jobs if spec.attempt]

        def read(spec: JobSpec) -> Heartbeat | None:
            return read_heartbeat(run.folder, spec.attempt.id) if spec.attempt else None

        for spec, heartbeat in zip(specs, at_once(read, specs), strict=True):
            watch = self._watches[spec.id]
            watch.silence.hear(heartbeat)
            for progress in heartbeat.progress if heartbeat else []:
                if progress not in watch.shown:
                    report(progress)
            watch.shown = heartbeat.progress if heartbeat else []
        return [(spec, self._watches[spec.id]) for spec in specs]

    def _cause_of_loss(self, spec: JobSpec, watch: _WatchedJob) -> str | None:
        if spec.attempt and spec.attempt.ending is not None:
            return spec.attempt.ending
        if watch.is_dead:
            return self._pools.cause(watch.child)
        # Silence counts from the poll after the last heartbeat, and the next poll may be too late.
        if watch.silence.seconds + 2 * watch.silence.interval >= self._rules.silence_seconds:
            return f"It has shown no sign of life for {watch.silence.seconds:.0f} s."
        return None

    def _is_leaving(self, spec: JobSpec, watch: _WatchedJob) -> bool:
        if spec.attempt and spec.attempt.ending is not None:
            # With the server away, there are no last log lines to wait for either.
            return not watch.child.has_ended and self._pools.is_answering
        return not self._cause_of_loss(spec, watch)

    # In both threads

    def _replace(self, run: Run, spec: JobSpec, cause: str) -> None:
        watch, retries = self._watches[spec.id], self._rules.retries
        if watch.is_inherited:  # it may have been cancelled with the earlier parent
            retries = max(retries, spec.failures + 1)
        run.update_as(self._attempt, lambda state: state.replace_job(spec, retries, cause))
        if all(other.id != spec.id for other in run.state.jobs):
            logger.warning("%s was lost, and is replaced. %s", spec.title, cause)
            may_be_alive = spec.attempt.ending is None if spec.attempt else watch.child.is_pending
            if spec.attempt or watch.child.is_pending:
                self._replaced.append((watch.child, time.monotonic()))
            if may_be_alive and not watch.child.has_ended:
                self._unwanted.append(watch.child.id)

    def _watch_new_jobs(self, run: Run) -> None:
        for spec in run.state.jobs:
            if spec.id not in self._watches:
                label = spec.pool if spec.actor is None else spec.role
                is_quiet = spec.actor is not None and not run.config.train.actors.logs
                child = self._pools.follow(PoolFlowRun(label, spec.flow_run, is_quiet))
                self._watches[spec.id] = _WatchedJob(child, is_inherited=spec.flow_run is not None)

    def _dismiss_unwanted(self) -> None:
        self._pools.dismiss([self._unwanted.popleft() for _ in range(len(self._unwanted))])

    def _end_replaced(self, seconds: float) -> None:
        """Ends the flow runs of jobs that were lost so long ago, since no process is left to."""
        before = time.monotonic() - seconds
        left = [child.id for child, at in self._replaced if at <= before and not child.has_ended]
        self._pools.dismiss(left if self._pools.is_answering else [], are_gone=True)

    @contextlib.contextmanager
    def _deciding(self, run: Run) -> Iterator[None]:
        """An error inside ends the run, unless the next poll may not meet it."""
        try:
            yield
        except (StoreError, SupersededError):
            raise
        except Exception as error:
            message = str(error) if isinstance(error, RollyardError) else repr(error)
            end = functools.partial(RunState.end, error=error, message=message)
            run.update_as(self._attempt, end)


@contextlib.contextmanager
def supervising(run: Run, attempt: str) -> Iterator[None]:
    if not run.state.jobs:
        yield
        return
    with server.impatient_client() as client:
        is_attaching = any(spec.attempt for spec in run.state.jobs)
        pools = PoolClient(client, logs_since=run.state.time if is_attaching else None)
        supervisor = Supervisor(run, attempt, pools)
        try:
            with (
                repeating(supervisor.poll_server, _POLL_SECONDS, exit_seconds=STOP_SECONDS),
                repeating(supervisor.poll_heartbeats, _POLL_SECONDS, exit_seconds=STOP_SECONDS),
            ):
                yield
        finally:
            with contextlib.suppress(StoreError):
                supervisor.await_exits()


def claim_with_pools(
    plan: RunPlan, bundle: bytes | None, owner: str | None = None, queued: bool = False
) -> RunHandle:
    """Claims the run, and cancels the earlier parent's flow runs that are no longer wanted."""
    before = None if plan.env_check else plan.reopened().state
    handle = claim(plan, bundle, owner, queued)
    if before and before.unstarted:
        wanted = {spec.flow_run for spec in open_run_handle(handle).state.jobs}
        wanted |= {before.queued_as} if before.owner == owner else set()
        dismiss([flow_run for flow_run in before.unstarted if flow_run not in wanted])
    return handle


def dismiss(flow_runs: list[str]) -> None:
    """Cancels flow runs that have not started: a pending pod cannot read a cancel in the store."""
    if flow_runs and server.has_own_server():
        with server.impatient_client() as client:
            PoolClient(client).dismiss(flow_runs)
