"""The parent's watch over its jobs. It alone replaces one, so no two retries ever meet."""

import contextlib
import functools
import logging
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import temporary_settings

from rollyard.core.background import repeating
from rollyard.core.errors import Cancelled, RollyardError, StoreError, SupersededError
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
_ROUND_SECONDS = 1.5
# Prefect also calls a job dead whose heartbeats it has missed, so the pulse has the last word.
_SILENCE_OF_THE_DEAD = 3 * HEARTBEAT_SECONDS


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
        return bool(state and state.is_final()) and self.silence.seconds >= _SILENCE_OF_THE_DEAD


class Supervisor:
    def __init__(self, run: Run, attempt: str, client: SyncPrefectClient) -> None:
        self._run = run
        self._attempt = attempt
        self._client = client
        self._rules = run.config.jobs
        self._watches: dict[str, _WatchedJob] = {}
        for order in run.state.jobs:
            if order.attempt and order.attempt.ending is None:
                logger.info("%s is under way: attaching to it.", order.title)
                self._watch(order).child.skip_logs_before(run.state.time)

    def look(self) -> None:
        """Whatever it decides goes into the run's log, where the main thread reads it too."""
        run = self._run
        try:
            run.refresh()
            run.require_lease(self._attempt)
            for order in run.state.jobs:
                if run.state.is_live and run.state.is_due(order):
                    self._look_after(order)
                elif order.id in self._watches:
                    self._listen(order)
        except (StoreError, SupersededError):
            raise
        except Exception as error:
            message = str(error) if isinstance(error, RollyardError) else repr(error)
            self._record(functools.partial(RunState.end, error=error, message=message))

    def see_off(self) -> None:
        """Once the run has ended, wait for every job to leave, and remove those that do not."""
        run, deadline = self._run, time.monotonic() + STOP_SECONDS
        run.refresh()
        if run.state.is_live or run.state.attempt.id != self._attempt:
            return  # the jobs go on, for another parent
        while any(map(self._is_leaving, run.state.jobs)) and time.monotonic() < deadline:
            time.sleep(0.25)
            run.refresh()
        for order in run.state.jobs:
            if not order.attempt or order.attempt.ending is None:
                self._watch(order).child.dismiss()

    def _is_leaving(self, order: JobSpec) -> bool:
        if order.attempt is None:
            return False
        watch = self._listen(order)
        if order.attempt.ending is None:
            return not watch.is_dead and watch.silence.seconds < self._rules.silence_seconds
        # With the server away, there are no last log lines to wait for either.
        return not watch.child.has_ended and watch.child.is_known

    def _look_after(self, order: JobSpec) -> None:
        watch = self._listen(order)
        child, state = watch.child, watch.child.state
        if order.attempt is None:
            if is_cancelled(state) and not watch.is_inherited:  # a started job sees that itself
                raise Cancelled
            if state and state.is_failed():
                self._run.refresh()
                if order in self._run.state.jobs:  # or it had started, and has said why itself
                    raise error_for(state, order.title)
            elif state and (state.is_final() or state.is_cancelling()):
                self._replace(order, child.cause())
            else:
                self._start(order, watch)
        elif order.attempt.ending is not None:
            self._replace(order, order.attempt.ending)
        elif watch.is_dead:
            self._replace(order, child.cause())
        elif watch.silence.seconds >= self._rules.silence_seconds:
            self._replace(order, f"It has shown no sign of life for {watch.silence.seconds:.0f} s.")

    def _listen(self, order: JobSpec) -> _WatchedJob:
        watch = self._watch(order)
        if watch.is_dead:
            return watch
        watch.child.poll()
        if order.attempt:
            heartbeat = read_heartbeat(self._run.folder, order.attempt.id)
            watch.silence.hear(heartbeat)
            for progress in heartbeat.progress if heartbeat else []:
                if progress not in watch.shown:
                    report(progress)
            watch.shown = heartbeat.progress if heartbeat else []
        return watch

    def _start(self, order: JobSpec, watch: _WatchedJob) -> None:
        child = watch.child
        watch.submitted = watch.submitted or time.monotonic()
        if time.monotonic() - watch.submitted > self._rules.start_seconds:
            raise RollyardError(
                f"{order.title} did not start within {self._rules.start_seconds:g} s "
                f"(jobs.start_seconds). {child.cause()}"
            )
        if child.id is None:
            self._submit(order, child)
            if child.id:
                logger.info("%s is submitted.", order.title)
        if child.id != order.flow_run:
            self._record(lambda state: state.submit_job(order, child.id))

    def _submit(self, order: JobSpec, child: PoolFlowRun) -> None:
        run = self._run
        section = getattr(run.config, order.steps[0]) if order.steps else run.config.train.actors
        variables = requirements.job_variables(section.resources)
        has_actors = any(other.actor is not None for other in run.state.jobs)
        if has_actors and (order.actor is not None or "train" in order.steps):
            with child.asking():
                variables |= requirements.actor_variables(self._client, run).get(order.pool, {})
            if not child.is_known:
                return
        with temporary_settings(IMPATIENCE):  # the other jobs must not wait for this one
            child.submit(
                requirements.step_deployment(order.pool),
                key=order.id,
                flow_run_name=f"{run.name}-{re.sub('[+ ]', '-', order.role)}",
                parameters={
                    "ticket": RunHandle(run=run.name, uri=run.folder.uri, attempt=order.id)
                },
                job_variables=variables,
            )

    def _replace(self, order: JobSpec, cause: str) -> None:
        self._record(lambda state: state.replace_job(order, self._rules.retries, cause))
        if all(other.id != order.id for other in self._run.state.jobs):
            logger.warning("%s was lost, and is replaced. %s", order.title, cause)
            child = self._watches.pop(order.id).child
            if order.attempt and order.attempt.ending is None:
                child.dismiss()

    def _watch(self, order: JobSpec) -> _WatchedJob:
        if order.id not in self._watches:
            label = order.pool if order.actor is None else order.role
            is_quiet = order.actor is not None and not self._run.config.train.actors.logs
            child = PoolFlowRun(self._client, label, order.flow_run, is_quiet)
            self._watches[order.id] = _WatchedJob(child, is_inherited=order.flow_run is not None)
        return self._watches[order.id]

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
            with repeating(supervisor.look, _ROUND_SECONDS, farewell=STOP_SECONDS):
                yield
        finally:
            with contextlib.suppress(StoreError):
                supervisor.see_off()


def claim_with_pools(
    plan: RunPlan, bundle: bytes | None, owner: str | None = None, queued: bool = False
) -> RunHandle:
    before = None if plan.env_check else plan.reopened().state
    handle = claim(plan, bundle, owner, queued)
    if before and before.unstarted:
        wanted = {order.flow_run for order in open_run_handle(handle).state.jobs}
        wanted |= {before.queued_as} if before.owner == owner else set()
        dismiss([flow_run for flow_run in before.unstarted if flow_run not in wanted])
    return handle


def dismiss(flow_runs: list[str]) -> None:
    """For those that have not started: a pending pod cannot read its dismissal in the store."""
    if flow_runs and has_own_server():
        with impatient_client() as client:
            for flow_run in flow_runs:
                PoolFlowRun(client, "cancel", flow_run).dismiss()
