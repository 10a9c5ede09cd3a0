"""The worker type `ray`. Each flow run is a job on a cluster, submitted through its Jobs API."""

import contextlib
import functools
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import anyio
import anyio.abc
import anyio.to_thread
from prefect.client.schemas.objects import FlowRun
from prefect.settings import get_current_settings
from prefect.workers.base import BaseJobConfiguration, BaseVariables, BaseWorker, BaseWorkerResult
from pydantic import BaseModel, ByteSize, Field, TypeAdapter

from rollyard.core.errors import InputError, LostError, RollyardError
from rollyard.core.libraries import TELEMETRY, require_extra
from rollyard.core.ray_cluster import ON_CLUSTER
from rollyard.infra.flow_run_states import FlowRunWatcher, is_cancelled, state_for

T = TypeVar("T")
_POLL_SECONDS = 2
_SECONDS_UNEXPLAINED = 10  # that a job may be pending before Ray's reason is passed on
_OUTAGE_SECONDS = 60
# Prefect copies the directory that it starts in, which would be wherever Ray was started.
_IN_AN_EMPTY_FOLDER = 'cd "$(mktemp -d)" && trap \'rmdir "$PWD"\' EXIT && '
_SECONDS_TO_CONNECT = 5
_SECONDS_TO_ANSWER = 30
_DASHBOARD = re.compile(r"https?://[^/@\s]+(/\S*)?")


class _RaySettings(BaseModel):
    address: str = Field(
        default="http://127.0.0.1:8265", description="The cluster's dashboard, which takes jobs."
    )
    cpus: float | None = Field(default=None, description="CPUs to reserve for the job's process.")
    gpus: float | None = Field(default=None, description="GPUs to reserve for it.")
    memory: str | None = Field(default=None, description="Memory to reserve for it, such as 4Gi.")
    node_selector: dict[str, str] = Field(
        default_factory=dict, description="Labels that its node must have."
    )


class RayVariables(BaseVariables, _RaySettings):
    pass


class RayJobConfiguration(BaseJobConfiguration, _RaySettings):
    @classmethod
    def _base_environment(cls) -> dict[str, str]:
        """Few variables, as Ray shows them. Prefect's default would hold the worker's password."""
        url = str(get_current_settings().api.url)
        return {**TELEMETRY, "PREFECT_API_URL": url, ON_CLUSTER: "1"}

    def submission(self) -> dict[str, Any]:
        size = self.memory and TypeAdapter(ByteSize).validate_python(self.memory.rstrip("B") + "B")
        return {
            "entrypoint": f"{_IN_AN_EMPTY_FOLDER}{self.command}",
            "runtime_env": {"env_vars": self.env},
            "metadata": self.labels,
            "entrypoint_num_cpus": self.cpus,
            "entrypoint_num_gpus": self.gpus,
            "entrypoint_memory": int(size) if size else None,
            "entrypoint_label_selector": self.node_selector or None,
        }


class RayWorker(BaseWorker[RayJobConfiguration, RayVariables, BaseWorkerResult]):
    type = "ray"
    job_configuration = RayJobConfiguration
    job_configuration_variables = RayVariables

    _description = "Run Rollyard's steps on a Ray cluster, through its Jobs API."
    _display_name = "Ray"

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._reached: set[str] = set()
        self._watcher = FlowRunWatcher()

    async def run(
        self,
        flow_run: FlowRun,
        configuration: RayJobConfiguration,
        task_status: anyio.abc.TaskStatus[Any] | None = None,
    ) -> BaseWorkerResult:
        address, job = configuration.address, f"rollyard-{uuid.uuid4().hex[:16]}"
        status = task_status or anyio.TASK_STATUS_IGNORED
        try:
            jobs = await _in_thread(_connect, address)
            self._reached.add(address)
            with _explained(address):
                await _in_thread(jobs.submit_job, submission_id=job, **configuration.submission())
        except RollyardError as error:
            # A cluster that has answered before may come back.
            state = state_for(error if address in self._reached else InputError(str(error)))
            self._logger.error("%s", error)
            await self.client.set_flow_run_state(flow_run.id, state)
            status.started(error)
            return BaseWorkerResult(identifier=job, status_code=1)
        status.started(job)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_print_output, jobs, job)
            code = await self._watch(flow_run, jobs, job)
            tasks.cancel_scope.deadline = anyio.current_time() + 2 * _POLL_SECONDS
        return BaseWorkerResult(identifier=job, status_code=code)

    async def kill_infrastructure(
        self, infrastructure_pid: str, configuration: RayJobConfiguration, grace_seconds: int = 30
    ) -> None:
        jobs = await _in_thread(_connect, configuration.address)
        with _explained(configuration.address):
            await _in_thread(jobs.stop_job, infrastructure_pid)

    async def _watch(self, flow_run: FlowRun, jobs: Any, job: str) -> int:
        """Polls the job until it ends, and returns its exit code. Warnings go to the flow run."""
        log, address = self.get_flow_run_logger(flow_run), jobs.get_address()
        submitted = seen = time.monotonic()
        is_explained = False
        while True:
            await anyio.sleep(_POLL_SECONDS)
            try:
                with _explained(address):
                    info = await _in_thread(jobs.get_job_info, job)
            except RollyardError as error:
                if time.monotonic() - seen < _OUTAGE_SECONDS:
                    continue
                log.error("The Ray job %s is given up. %s", job, error)
                return 1
            seen = time.monotonic()
            if info.status == "SUCCEEDED":
                return 0
            if info.status.is_terminal():
                last_line = (info.message or "").strip().rpartition("\n")[2]
                log.warning("The Ray job %s has %s. %s", job, info.status.lower(), last_line)
                return int(info.driver_exit_code or 1)
            if info.status == "PENDING":
                if await self._is_cancelling(flow_run):  # a job that has started sees that itself
                    await self._cancel_run(flow_run.id)
                    return 0
                if not is_explained and seen - submitted > _SECONDS_UNEXPLAINED:
                    is_explained = True
                    log.warning("The Ray job %s is pending. %s", job, info.message)

    async def _is_cancelling(self, flow_run: FlowRun) -> bool:
        now = await self._watcher.read(self.client, flow_run.id, _POLL_SECONDS)
        return now is not None and is_cancelled(now.state)


async def _in_thread(call: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Makes a call of Ray's client, which blocks, in a thread."""
    bound = functools.partial(call, *arguments, **options)
    return await anyio.to_thread.run_sync(bound, abandon_on_cancel=True)


async def _print_output(jobs: Any, job: str) -> None:
    """Prints the job's output. If the stream breaks, `ray job logs` still has it."""
    with contextlib.suppress(Exception):
        async for text in jobs.tail_job_logs(job):
            print(text, end="", flush=True)


def _connect(address: str) -> Any:
    """A `JobSubmissionClient` with time limits, once the cluster has accepted this machine."""
    if not _DASHBOARD.fullmatch(address):  # it is not shown, since it may hold a password
        raise InputError(
            "The pool's address must be that of Ray's dashboard, with no password in it, such as "
            "http://head:8265. Set pools.NAME.variables.address with `rollyard deploy`."
        )
    require_extra("ray", "The worker of a Ray pool", "ray")
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):  # type: ignore[misc]
        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            limits = (_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER)  # Ray sets none
            return super()._do_request(*arguments, timeout=limits, **options)

    for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"):  # Ray prefers these to its argument
        os.environ.pop(name, None)
    with _explained(address):
        return Client(address)


@contextlib.contextmanager
def _explained(address: str) -> Iterator[None]:
    """Turns Ray's errors into LostError if a retry may help, and else into InputError."""
    from ray.exceptions import AuthenticationError

    try:
        yield
    except AuthenticationError:
        raise InputError(
            f"The pool's worker lacks the token of the Ray cluster at {address}. Restart it with "
            "that token in RAY_AUTH_TOKEN, or with RAY_AUTH_MODE=disabled if the cluster has none."
        ) from None
    except (OSError, KeyError) as error:  # also an answer that is not Ray's
        raise LostError(
            f"The pool's worker cannot reach the Ray cluster at {address}. Start the cluster, or "
            f"set pools.NAME.variables.address to its dashboard. ({_last_line(error)})"
        ) from None
    except RuntimeError as error:
        raise LostError(f"The Ray cluster at {address} answers: {_last_line(error)}") from None


def _last_line(error: Exception) -> str:
    return str(error).strip(".\n").rpartition("\n")[2][:300]
