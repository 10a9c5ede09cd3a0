"""The worker type `azureml`. Each flow run is a command job, whose nodes form a Ray cluster."""

import asyncio
import contextlib
import time
import uuid
from typing import Any

from anyio.abc import TaskStatus
from prefect import states
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import InfrastructureNotFound, ObjectNotFound
from prefect.settings import get_current_settings
from prefect.workers.base import BaseWorker, BaseWorkerResult

from rollyard.core.errors import RollyardError
from rollyard.infra.azureml.jobs import DELETED, CommandJob, JobMonitor
from rollyard.infra.azureml.settings import AzureMLJobConfiguration, AzureMLVariables
from rollyard.infra.flow_run_states import STEP_FLOW, FlowRunWatcher, is_cancelled, state_for


class AzureMLWorker(BaseWorker[AzureMLJobConfiguration, AzureMLVariables, BaseWorkerResult]):
    type = "azureml"
    job_configuration = AzureMLJobConfiguration
    job_configuration_variables = AzureMLVariables

    _description = "Run Rollyard's steps as AzureML jobs, on a Ray cluster of their own."
    _display_name = "AzureML"

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._watcher = FlowRunWatcher()

    async def run(
        self,
        flow_run: FlowRun,
        configuration: AzureMLJobConfiguration,
        task_status: TaskStatus[Any] | None = None,
    ) -> BaseWorkerResult:
        name = f"rollyard-{uuid.uuid4().hex[:16]}"
        logger = self.get_flow_run_logger(flow_run)
        job = None
        try:
            configuration.require_sound()
            job = await asyncio.to_thread(CommandJob, name, configuration)
            page = await asyncio.to_thread(job.submit)
            logger.info("Submitted the AzureML job %s. %s", name, page)
        except RollyardError as error:
            job = None
            await self.client.set_flow_run_state(flow_run.id, state_for(error))
        if task_status:
            task_status.started(name if job else None)
        if job:
            monitor = JobMonitor(job, logger)
            await self._follow(flow_run, monitor, configuration.grace_seconds)
            is_step = configuration.labels.get("prefect.io/flow-name") == STEP_FLOW
            await self._end_flow_run(flow_run, monitor, name, is_step)
        # For any other code, Prefect would replace the flow run's state with a vaguer one.
        return BaseWorkerResult(identifier=name, status_code=0)

    async def kill_infrastructure(
        self,
        infrastructure_pid: str,
        configuration: AzureMLJobConfiguration,
        grace_seconds: int = 30,
    ) -> None:
        job = await asyncio.to_thread(CommandJob, infrastructure_pid, configuration)
        if await asyncio.to_thread(job.status) == DELETED:
            raise InfrastructureNotFound(f"There is no AzureML job {infrastructure_pid}.")
        await asyncio.to_thread(job.cancel)

    async def _follow(self, flow_run: FlowRun, monitor: JobMonitor, grace_seconds: float) -> None:
        """Polls the job until it ends, and cancels it if its flow run is cancelled.

        Prefect cancels only what has not started, and only if it is told to. A step that has
        started sees a cancel itself, and is given time to save.
        """
        due, has_begun = None, False
        while not monitor.has_ended:
            await asyncio.sleep(seconds := get_current_settings().worker.query_seconds)
            if now := await self._watcher.read(self.client, flow_run.id, seconds):
                has_begun = now.run_count > flow_run.run_count
                if not due and is_cancelled(now.state):
                    due = time.monotonic() + (grace_seconds if now.start_time else 0)
            is_due = due is not None and time.monotonic() >= due
            await asyncio.to_thread(monitor.poll, is_due, has_begun)

    async def _end_flow_run(
        self, flow_run: FlowRun, monitor: JobMonitor, name: str, is_step: bool
    ) -> None:
        """Ends a flow run that its job has left unfinished.

        A step's parent replaces a preempted job. Any other flow run is scheduled again.
        """
        with contextlib.suppress(ObjectNotFound):
            now = await self.client.read_flow_run(flow_run.id)
            state = now.state
            if not state or now.infrastructure_pid not in (None, name):
                return  # it has been retried as another job
            if state.is_pending() and now.run_count > flow_run.run_count:
                return  # or is about to be
            if state.is_cancelling():
                ending: State[Any] = states.Cancelled(message=f"The AzureML job {name} has ended.")
            elif (
                monitor.was_preempted and not is_step and (state.is_running() or state.is_crashed())
            ):
                ending = states.AwaitingRetry(message=str(monitor.cause()))
            elif state.is_pending() or state.is_running():
                ending = state_for(monitor.cause())
                if lines := monitor.last_lines():
                    self.get_flow_run_logger(flow_run).info("Its nodes' last lines:\n%s", lines)
            else:
                return
            await self.client.set_flow_run_state(flow_run.id, ending)
