"""A flow run on a pool, as the process that asked for it sees it."""

import contextlib
import logging
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import LogFilter
from prefect.client.schemas.objects import FlowRun, Log, State
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelling

from rollyard.flows.work_pools.requirements import lack_of_worker

logger = logging.getLogger(__name__)
_PAGE = 200  # the most that a server gives by default
_CANCEL_TRIES = 3  # tries, since nobody will ask again
_LATENESS = timedelta(seconds=30)  # logs come in batches, from processes with different clocks
_ENGINE_LOGGERS = ("prefect.flow_runs", "prefect.task_runs")


class PoolFlowRun:
    """Submits, polls and cancels a flow run. While the server is away, the last state stands."""

    def __init__(
        self,
        client: SyncPrefectClient,
        label: str,
        flow_run: str | None = None,
        quiet: bool = False,
    ) -> None:
        self._quiet = quiet
        self._client = client
        self._label = label
        self._run: FlowRun | None = None
        self._since: datetime | None = None
        self._relayed: dict[UUID, datetime] = {}
        self._worker_warning = ""
        self._warned_at: datetime | None = None
        self._server_error = ""
        self.id = flow_run

    @property
    def state(self) -> State[Any] | None:
        return self._run.state if self._run else None

    @property
    def has_ended(self) -> bool:
        return self.id is None or (self.state is not None and self.state.is_final())

    @property
    def is_known(self) -> bool:
        """Whether the server answered when it was last asked."""
        return not self._server_error

    def submit(self, deployment: str, key: str, **options: Any) -> None:
        """Creates the flow run, or finds the one that was created with the same key."""
        with self.tolerating_server_errors():
            submitted: Any = run_deployment(deployment, timeout=0, idempotency_key=key, **options)
            self.id = str(submitted.id)

    def skip_logs_before(self, time: datetime) -> None:
        self._since = time

    def poll(self) -> None:
        """Reads the flow run's state, and relays its new log lines."""
        if self.id:
            with self.tolerating_server_errors():
                try:
                    self._run = self._client.read_flow_run(UUID(self.id))
                except ObjectNotFound:  # deleted, perhaps with the whole database
                    self.id = self._run = None
                    return
                self._relay_logs()

    def dismiss(self) -> None:
        """Cancels the flow run. On Kubernetes, that is prompt only until its pod has started."""
        for _ in range(_CANCEL_TRIES):
            if self.id and not self.has_ended:
                with self.tolerating_server_errors():
                    self._client.set_flow_run_state(UUID(self.id), Cancelling())
            if self.is_known or self.has_ended:
                return

    def cause(self) -> str:
        """Explains why the flow run has not started, or why it was lost."""
        run, state = self._run, self.state
        if run and state and state.is_scheduled() and not self._server_error:
            with self.tolerating_server_errors():
                pool = self._client.read_work_pool(str(run.work_pool_name))
                return lack_of_worker(self._client, pool) or (
                    f"No worker of {pool.name} has taken it: they have just stopped, or the "
                    "pool is at its concurrency limit."
                )
        if run and run.start_time and self._warned_at and self._warned_at < run.start_time:
            self._worker_warning = ""  # about a slow start, which has come since
        where = f" (as {run.infrastructure_pid})" if run and run.infrastructure_pid else ""
        said = f"Prefect shows it as {state.name}{where}. {state.message or ''}" if state else ""
        return self._worker_warning or self._server_error or said.strip()

    def _relay_logs(self) -> None:
        only: dict[str, Any] = {"flow_run_id": {"any_": [self.id]}}
        if self._quiet:
            only["level"] = {"ge_": logging.WARNING}
        if self._since:
            only["timestamp"] = {"after_": self._since}
        offset = 0
        while page := self._client.read_logs(LogFilter(**only), limit=_PAGE, offset=offset):
            for log in page:
                if log.id not in self._relayed:
                    self._relayed[log.id] = log.timestamp
                    self._relay(log)
            offset += len(page)
            if len(page) < _PAGE:
                break
        if self._relayed:
            since = max(self._relayed.values()) - _LATENESS
            self._since = since = max(since, self._since or since)
            self._relayed = {id_: time for id_, time in self._relayed.items() if time >= since}

    def _relay(self, log: Log) -> None:
        """Logs Rollyard's lines here, and of Prefect's own lines only its workers' warnings."""
        if log.name.startswith("rollyard"):
            logger.log(log.level, "[%s] %s", self._label, log.message)
        elif log.level >= logging.WARNING and log.name not in _ENGINE_LOGGERS:
            self._worker_warning = log.message.strip().rpartition("\n")[2]
            self._warned_at = log.timestamp
            logger.warning("[%s] %s", self._label, self._worker_warning)

    @contextlib.contextmanager
    def tolerating_server_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, ObjectNotFound, ValueError) as error:  # also a proxy's page
            if isinstance(error, ObjectNotFound):
                message = "Its deployment is missing. Run `rollyard deploy`."
            elif isinstance(error, httpx.HTTPStatusError):
                message = f"Prefect's server answers: {error.response.text[:300]}"
            else:
                message = "Prefect's server does not answer."
            if message != self._server_error:
                logger.warning("[%s] %s", self._label, message)
            self._server_error = message
        else:
            self._server_error = ""
