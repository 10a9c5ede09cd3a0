"""Submits a command job through the Azure SDK, and follows it to its end. Every call blocks."""

import collections
import contextlib
import logging
import re
import time
from collections.abc import Iterator
from typing import Any

from rollyard.core.errors import InputError, LostError, RollyardError
from rollyard.core.libraries import require_extra
from rollyard.infra.azureml.node import FAILED, REFUSED
from rollyard.infra.azureml.settings import AzureMLJobConfiguration

DELETED = "Deleted"
"""The status of a job that no longer exists."""
_NODE_LOG = re.compile(r"user_logs/(?:retry_\d+/)?std_log\D*(\d*)\.txt")
_WAITING = ("NotStarted", "Starting", "Provisioning", "Preparing", "Queued")
_ENDED = ("Completed", "Failed", "Canceled", DELETED)
_STUCK = ("NotResponding", "Paused")  # the SDK calls them ended, but they may hold their nodes
_OUTAGE_SECONDS = 3600
_LAST_LINES = 20


class CommandJob:
    """An AzureML command job. The SDK's errors become errors that name the fix."""

    def __init__(self, name: str, settings: AzureMLJobConfiguration) -> None:
        require_extra("azureml", "The worker", "azure", "azure.ai", "azure.ai.ml", "azure.identity")
        from azure.ai.ml import MLClient
        from azure.core import PipelineClient
        from azure.identity import DefaultAzureCredential

        self.name = name
        self.error = ""
        """What AzureML itself says of a failure, as of the last `new_lines`."""
        self._settings = settings
        self._read: dict[str, int] = {}
        self._blobs = PipelineClient("", policies=[], connection_timeout=10, read_timeout=60)
        with self._explained():
            self._jobs = MLClient(
                DefaultAzureCredential(),
                settings.subscription,
                settings.resource_group,
                settings.workspace,
                enable_telemetry=False,
                show_progress=False,
                retry_status=10,  # the SDK waits as long as a 429 asks, but only three times
            ).jobs

    def submit(self) -> str:
        """Submits the job, and returns its studio URL. Its fixed name makes a repeat harmless."""
        from azure.ai.ml import Input, PyTorchDistribution, command
        from azure.ai.ml.entities import Environment, ManagedIdentityConfiguration

        settings, image = self._settings, self._settings.image
        with self._explained():
            job = command(
                name=self.name,
                display_name=settings.name,
                experiment_name=settings.experiment,
                tags=settings.labels,
                compute=settings.compute,
                environment=_without_prefix(image)
                if image.startswith("azureml:")
                else Environment(image=image),
                command=settings.node_command(),
                environment_variables=settings.open_variables(),
                inputs={
                    key: Input(type="uri_folder", path=_without_prefix(asset), mode="ro_mount")
                    for key, asset in settings.inputs.items()
                },
                identity=ManagedIdentityConfiguration(client_id=settings.identity or None),
                instance_count=settings.nodes,
                # For its documented variables. AzureML's Ray distribution is experimental.
                distribution=PyTorchDistribution(process_count_per_instance=1),
                shm_size=settings.shm_size,
            )
            return self._jobs.create_or_update(job).studio_url or ""

    def status(self) -> str:
        from azure.core.exceptions import ResourceNotFoundError

        with self._explained():
            try:
                status = self._jobs.get(self.name).status or "Unknown"
            except ResourceNotFoundError:
                return DELETED
        return str(getattr(status, "value", status))

    def cancel(self) -> None:
        with self._explained():
            self._jobs.begin_cancel(self.name, polling=False)

    def new_lines(self, has_ended: bool) -> Iterator[tuple[int, str]]:
        """The log lines since the last call, each with its node's rank."""
        with self._explained():
            # `jobs.stream` only prints, only for rank 0, and nothing once a job has ended.
            details = self._jobs._runs_operations.get_run_details(self.name)
            error: Any = details.error and details.error.error
            self.error = " ".join((error.message or "").split()) if error else ""
            for path, url in sorted((details.log_files or {}).items()):
                if found := _NODE_LOG.fullmatch(path):
                    data = self._read_from(url, self._read.get(path, 0))
                    data = data if has_ended else data[: data.rfind(b"\n") + 1]
                    self._read[path] = self._read.get(path, 0) + len(data)
                    for line in data.decode(errors="replace").splitlines():
                        yield int(found[1] or 0), line

    def _read_from(self, url: str, offset: int) -> bytes:
        """The rest of a log file. The URL is signed, so it stays out of messages."""
        from azure.core.exceptions import AzureError
        from azure.core.rest import HttpRequest

        request = HttpRequest("GET", url, headers={"Range": f"bytes={offset}-"})
        try:
            response = self._blobs.send_request(request)
        except AzureError:
            raise LostError("The workspace's storage does not answer.") from None
        if response.status_code in (404, 416):  # nothing new
            return b""
        if response.status_code not in (200, 206):
            raise LostError(f"The workspace's storage answers {response.status_code}.")
        return bytes(response.content[offset if response.status_code == 200 else 0 :])

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from azure.ai.ml.exceptions import MlException
        from azure.core.exceptions import AzureError, ClientAuthenticationError

        try:
            yield
        except AzureError as error:
            status, said = getattr(error, "status_code", None), " ".join(str(error).split())
            where = f"The workspace {self._settings.workspace}"
            if status == 403 or isinstance(error, ClientAuthenticationError):
                raise InputError(
                    f"{where} does not let the worker in. Sign it in to Azure, with the role "
                    f"AzureML Data Scientist. {said}"
                ) from None
            if status in (400, 404) or isinstance(error, MlException):
                raise InputError(
                    f"{where} refuses the job. Check the pool's variables. {said}"
                ) from None
            raise LostError(f"{where} does not answer. {said}") from None


def _without_prefix(asset: str) -> str:
    """The SDK does not expect the prefix before NAME@latest."""
    return asset if "://" in asset else asset.removeprefix("azureml:")


class JobMonitor:
    """Follows a job to its end: its status, its nodes' output, and why it failed."""

    def __init__(self, job: CommandJob, logger: "logging.LoggerAdapter[Any]") -> None:
        self._job = job
        self._logger = logger
        self._status = ""
        self._heard = time.monotonic()
        self._warned_of: set[str] = set()
        self._is_cancelled = self._has_run = False
        self.was_preempted = False
        """Whether the job has lost its nodes, and AzureML has queued it again."""
        self._tails: dict[int, collections.deque[str]] = {}

    @property
    def has_ended(self) -> bool:
        return self._status in _ENDED or (self._status in _STUCK and self._is_cancelled)

    def poll(self, cancel: bool, has_begun: bool) -> None:
        """Reads the status and new output. While Azure is unreachable, the last status stands.

        A job that is preempted once its flow run `has_begun` is cancelled. It would otherwise wait
        for nodes, to repeat work that has gone to another job by then.
        """
        job = self._job
        try:
            before, self._status = self._status, job.status()
            if self._status != before:
                self._logger.info("The AzureML job %s is %s.", job.name, self._status)
            self._has_run |= self._status == "Running"
            self.was_preempted |= has_begun and self._has_run and self._status in _WAITING
            is_unwanted = cancel or self.was_preempted or self._status in _STUCK
            if is_unwanted and not (self._is_cancelled or self.has_ended):
                job.cancel()
                self._is_cancelled = True
            self._heard = time.monotonic()
        except RollyardError as error:
            if time.monotonic() - self._heard > _OUTAGE_SECONDS:
                raise
            self._warn_once("status", error)
            return
        self._warned_of.discard("status")
        try:
            for rank, line in job.new_lines(self.has_ended) if self._status != DELETED else ():
                print(f"{job.name}[{rank}] {line}", flush=True)
                self._tails.setdefault(rank, collections.deque(maxlen=_LAST_LINES)).append(line)
        except Exception as error:  # the job matters more than its logs
            self._warn_once("logs", error)

    def last_lines(self) -> str:
        tails = sorted(self._tails.items())
        return "\n".join(f"[{rank}] {line}" for rank, tail in tails for line in tail)

    def cause(self) -> RollyardError:
        """The error for a flow run that could not report its end, from the nodes' last lines."""
        if self.was_preempted:
            return LostError(f"The AzureML job {self._job.name} was preempted.")
        lines = [line for _, tail in sorted(self._tails.items()) for line in tail]
        subject = f"The AzureML job {self._job.name} is {self._status}."
        if refusals := [line for line in lines if line.startswith(REFUSED)]:
            return InputError(refusals[0].removeprefix(REFUSED))
        told = [line.removeprefix(FAILED) for line in lines if line.startswith(FAILED)]
        last = [f"Its last line: {line}" for line in self._tails.get(0, ()) if line.strip()][-1:]
        said = [*dict.fromkeys(told)][:3] or last
        return LostError(" ".join(filter(None, [subject, *said, self._job.error])))

    def _warn_once(self, what: str, error: Exception) -> None:
        if what not in self._warned_of:
            self._logger.warning("Cannot follow the %s of %s. %s", what, self._job.name, error)
        self._warned_of.add(what)
