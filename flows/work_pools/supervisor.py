"""The parent's supervision of its jobs on pools: it submits, watches and replaces them.

Only the parent replaces a job, so two retries of one job never run at once.
"""

import contextlib
import functools
import logging
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import temporary_settings

from rollyard.core.errors import Cancelled, RollyardError, StoreError, SupersededError
from rollyard.core.periodic import repeating
from rollyard.flows.server import IMPATIENCE, has_own_server, impatient_client
from rollyard.flows.work_pools import requirements
from rollyard.flows.work_pools.pool_flow_run import PoolFlowRun
from rollyard.infra.flow_run_states import error_for, is_cancelled
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.planning.claim import claim
from rollyard.tasks.planning.run_plan import RunPlan
from rollyard.tasks.records.heartbeats import (
    HEARTBEAT_SECONDS,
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
    submitted: float | None = None
    """When this parent began to wait for the job's start."""
    is_inherited: bool = False
    silence: SilenceTimer = field(default_factory=SilenceTimer)
    shown: list[Progress] = field(default_factory=list)

    @property
    def is_dead(self) -> bool:
        state = self.child.state
        return bool(state and state.is_final()) and self.silence.seconds >= _DEAD_AFTER_SECONDS


class Supervisor:
    def __init__(self, run: Run, attempt: str, client: SyncPrefectClient) -> None:
        self._run = run
        self._attempt = attempt
        self._client = client
        self._rules = run.config.jobs
        self._watches: dict[str, _WatchedJob] = {}
        for spec in run.state.jobs:
            if spec.attempt and spec.attempt.ending is None:
                logger.info("%s is under way: attaching to it.", spec.title)
                self._watch(spec).child.skip_logs_before(run.state.time)

    def poll(self) -> None:
        """Checks each job once. Decisions go into the run's log, which the main thread reads."""
        run = self._run
        try:
            run.refresh()
            run.require_lease(self._attempt)
            for spec in run.state.jobs:
                if run.state.is_live and run.state.is_due(spec):
                    self._supervise(spec)
                elif spec.id in self._watches:
                    self._poll_job(spec)
        except (StoreError, SupersededError):
            raise
        except Exception as error:
            message = str(error) if isinstance(error, RollyardError) else repr(error)
            self._record(functools.partial(RunState.end, error=error, message=message))

    def await_exits(self) -> None:
        """Once the run has ended, wait for every job to leave, and remove those that do not."""
        run, deadline = self._run, time.monotonic() + STOP_SECONDS
        run.refresh()
        if run.state.is_live or run.state.attempt.id != self._attempt:
            return  # the jobs go on, for another parent
        while any(map(self._is_leaving, run.state.jobs)) and time.monotonic() < deadline:
            time.sleep(0.25)
            run.refresh()
        for spec in run.state.jobs:
            if not spec.attempt or spec.attempt.ending is None:
                self._watch(spec).child.dismiss()

    def _is_leaving(self, spec: JobSpec) -> bool:
        if spec.attempt is None:
            return False
        watch = self._poll_job(spec)
        if spec.attempt.ending is None:
            return not watch.is_dead and watch.silence.seconds < self._rules.silence_seconds
        # With the server away, there are no last log lines to wait for either.
        return not watch.child.has_ended and watch.child.is_known

    def _supervise(self, spec: JobSpec) -> None:
        watch = self._poll_job(spec)
        child, state = watch.child, watch.child.state
        if spec.attempt is None:
            if is_cancelled(state) and not watch.is_inherited:  # a started job sees that itself
                raise Cancelled
            if state and state.is_failed():
                self._run.refresh()
                if spec in self._run.state.jobs:  # or it had started, and has said why itself
                    raise error_for(state, spec.title)
            elif state and (state.is_final() or state.is_cancelling()):
                self._replace(spec, child.cause())
            else:
                self._start(spec, watch)
        elif spec.attempt.ending is not None:
            self._replace(spec, spec.attempt.ending)
        elif watch.is_dead:
            self._replace(spec, child.cause())
        elif watch.silence.seconds >= self._rules.silence_seconds:
            self._replace(spec, f"It has shown no sign of life for {watch.silence.seconds:.0f} s.")

    def _poll_job(self, spec: JobSpec) -> _WatchedJob:
        watch = self._watch(spec)
        if watch.is_dead:
            return watch
        watch.child.poll()
        if spec.attempt:
            heartbeat = read_heartbeat(self._run.folder, spec.attempt.id)
            watch.silence.hear(heartbeat)
            for progress in heartbeat.progress if heartbeat else []:
                if progress not in watch.shown:
                    report(progress)
            watch.shown = heartbeat.progress if heartbeat else []
        return watch

    def _start(self, spec: JobSpec, watch: _WatchedJob) -> None:
        child = watch.child
        watch.submitted = watch.submitted or time.monotonic()
        if time.monotonic() - watch.submitted > self._rules.start_seconds:
            raise RollyardError(
                f"{spec.title} did not start within {self._rules.start_seconds:g} s "
                f"(jobs.start_seconds). {child.cause()}"
            )
        if child.id is None:
            self._submit(spec, child)
            if child.id:
                logger.info("%s is submitted.", spec.title)
        if child.id != spec.flow_run:
            self._record(lambda state: state.submit_job(spec, child.id))

    def _submit(self, spec: JobSpec, child: PoolFlowRun) -> None:
        run = self._run
        section = getattr(run.config, spec.steps[0]) if spec.steps else run.config.train.actors
        variables = requirements.job_variables(section.resources)
        has_actors = any(other.actor is not None for other in run.state.jobs)
        if has_actors and (spec.actor is not None or "train" in spec.steps):
            with child.tolerating_server_errors():
                variables |= requirements.actor_variables(self._client, run).get(spec.pool, {})
            if not child.is_known:
                return
        with temporary_settings(IMPATIENCE):  # the other jobs must not wait for this one
            child.submit(
                requirements.step_deployment(spec.pool),
                key=spec.id,
                flow_run_name=f"{run.name}-{re.sub('[+ ]', '-', spec.role)}",
                parameters={"ticket": RunHandle(run=run.name, uri=run.folder.uri, attempt=spec.id)},
                job_variables=variables,
            )

    def _replace(self, spec: JobSpec, cause: str) -> None:
        self._record(lambda state: state.replace_job(spec, self._rules.retries, cause))
        if all(other.id != spec.id for other in self._run.state.jobs):
            logger.warning("%s was lost, and is replaced. %s", spec.title, cause)
            child = self._watches.pop(spec.id).child
            if spec.attempt and spec.attempt.ending is None:
                child.dismiss()

    def _watch(self, spec: JobSpec) -> _WatchedJob:
        if spec.id not in self._watches:
            label = spec.pool if spec.actor is None else spec.role
            is_quiet = spec.actor is not None and not self._run.config.train.actors.logs
            child = PoolFlowRun(self._client, label, spec.flow_run, is_quiet)
            self._watches[spec.id] = _WatchedJob(child, is_inherited=spec.flow_run is not None)
        return self._watches[spec.id]

    def _record(self, change: Callable[[RunState], RunState]) -> None:
        self._run.update_as(self._attempt, change)


@contextlib.contextmanager
def supervising(run: Run, attempt: str) -> Iterator[None]:
    if not run.state.jobs:
        yield
        return
    with impatient_client() as client:
        supervisor = Supervisor(run.reopened(patience=0), attempt, client)
        try:
            with repeating(supervisor.poll, _POLL_SECONDS, exit_seconds=STOP_SECONDS):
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
    if flow_runs and has_own_server():
        with impatient_client() as client:
            for flow_run in flow_runs:
                PoolFlowRun(client, "cancel", flow_run).dismiss()
