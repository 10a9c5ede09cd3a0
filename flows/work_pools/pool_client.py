"""Flow runs on pools, as the process that asked for them sees them.

Prefect Cloud limits an account's requests a minute. So flow runs are submitted, read and cancelled
in batches, and a poll takes at most three requests however many there are.
"""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, LogFilter
from prefect.client.schemas.objects import FlowRun, Log, State
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound

from rollyard.flows.work_pools.requirements import lack_of_worker
from rollyard.tasks.records.commits import now

logger = logging.getLogger(__name__)
MOST_SUBMITTED = 32
"""In one request, which even a busy server has to answer in time."""
_MOST_CANCELLED, _PAGE = 50, 200  # the most that a server takes by default
_CANCEL_TRIES = 3  # tries, since nobody will ask again
_LATENESS = timedelta(seconds=30)  # logs come in batches, from processes with different clocks
_ENGINE_LOGGERS = ("prefect.flow_runs", "prefect.task_runs")
# After these, a worker leaves a flow run alone, unless that is still Scheduled.
_WORKER_GIVES_UP = ("Failed to update state of flow run", "Failed to submit flow run")
_SERVER_ERRORS = (httpx.HTTPError, ObjectNotFound, ValueError)  # the last for a proxy's page


@dataclass(eq=False)
class PoolFlowRun:
    """What is known of one flow run. While the server is away, the last state stands."""

    label: str
    id: str | None = None
    is_quiet: bool = False
    """Whether only its warnings are relayed."""
    run: FlowRun | None = None
    worker_warning: Log | None = None
    given_up_at: datetime | None = None
    """When a worker last failed to start it, or to tell the server what became of it."""
    refusal: str = ""
    """Why it could not be submitted."""

    @property
    def state(self) -> State[Any] | None:
        return self.run.state if self.run else None

    @property
    def has_ended(self) -> bool:
        return self.id is None or (self.state is not None and self.state.is_final())

    @property
    def is_pending(self) -> bool:
        return self.state is not None and self.state.is_pending()

    @property
    def is_abandoned(self) -> bool:
        """Whether a worker took it and then gave up, so that it would stay Pending for ever."""
        state, at = self.state, self.given_up_at
        return bool(state and at and self.is_pending and state.timestamp <= at)


class PoolClient:
    """Submits, polls and cancels flow runs. A server's error is a warning, and never raised."""

    def __init__(self, client: SyncPrefectClient, logs_since: datetime | None = None) -> None:
        self.prefect = client
        self._followed: list[PoolFlowRun] = []
        self._to_read: deque[PoolFlowRun] = deque()
        self._logs = {
            False: _LogReader(client, logging.NOTSET, logs_since),
            True: _LogReader(client, logging.WARNING, logs_since),
        }
        self._polling = threading.Lock()
        self._server_error = ""

    @property
    def is_answering(self) -> bool:
        return not self._server_error

    def follow(self, child: PoolFlowRun) -> PoolFlowRun:
        self._followed.append(child)
        return child

    def submit(self, deployment: str, requests: Mapping[PoolFlowRun, dict[str, Any]]) -> None:
        """Creates flow runs, or finds those that were created with the same `idempotency_key`.

        Inside a flow they become its subflows, through one task run that stands for them all.
        """
        body = list(requests.values())
        try:
            path = f"/deployments/{self.prefect.read_deployment_by_name(deployment).id}"
            if (context := FlowRunContext.get()) and context.flow_run:
                link = {"flow_run_id": str(context.flow_run.id), "state": {"type": "PENDING"}}
                link |= {"name": deployment, "task_key": deployment}
                task = self._post("/task_runs/", link | {"dynamic_key": body[0]["idempotency_key"]})
                body = [request | {"parent_task_run_id": task["id"]} for request in body]
            results = self._post(f"{path}/create_flow_run/bulk", body)["results"]
            outcomes = [(one.get("flow_run_id"), _answer(one.get("error"))) for one in results]
        except _SERVER_ERRORS as error:
            outcomes = [(None, _explain(error))] * len(body)
        warned = {"", *(child.refusal for child in requests)}
        for child, outcome in zip(requests, outcomes, strict=True):
            child.id, child.refusal = outcome
            if child.refusal not in warned:
                logger.warning("[%s] %s", child.label, child.refusal)
                warned.add(child.refusal)

    def poll(self, all_logs: bool = False) -> None:
        """Reads a page of states and a page of logs of each kind. The next poll reads on."""
        with self._polling:
            if submitted := {child.id: child for child in self._followed if child.id}:
                with self.tolerating_errors():
                    self._read_states()
                    for is_quiet, reader in self._logs.items():
                        ids = [id_ for id_, one in submitted.items() if one.is_quiet == is_quiet]
                        for log in reader.read(ids, all_logs) if ids else ():
                            _relay(log, submitted[str(log.flow_run_id)])

    def dismiss(self, flow_runs: Iterable[str | None], are_gone: bool = False) -> None:
        """Cancels flow runs. On Kubernetes, that is prompt only until a pod has started.

        A flow run stays Cancelling until its process confirms that, unless they `are_gone`.
        """
        ids = list(filter(None, flow_runs))
        live = {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING", "PAUSED"]}}
        live["type"]["any_"] += ["CANCELLING"] if are_gone else []
        for start in range(0, len(ids), _MOST_CANCELLED):
            only = {"id": {"any_": ids[start : start + _MOST_CANCELLED]}, "state": live}
            body = {"flow_runs": only, "state": {"type": "CANCELLED" if are_gone else "CANCELLING"}}
            for _ in range(_CANCEL_TRIES):
                with self.tolerating_errors():
                    self._post("/flow_runs/bulk_set_state", body)
                    break
            else:
                return

    def cause(self, child: PoolFlowRun) -> str:
        """Explains why a flow run has not started, or why it was lost."""
        run, state, warning = child.run, child.state, child.worker_warning
        if run and state and state.is_scheduled() and self.is_answering:
            with self.tolerating_errors():
                pool = self.prefect.read_work_pool(str(run.work_pool_name))
                return lack_of_worker(self.prefect, pool) or (
                    f"No worker of {pool.name} has taken it: they have just stopped, or the "
                    "pool is at its concurrency limit."
                )
        # A warning from before the start was about a slow start.
        if warning and not (run and run.start_time and warning.timestamp < run.start_time):
            return _last_line(warning)
        where = f" (as {run.infrastructure_pid})" if run and run.infrastructure_pid else ""
        said = f"Prefect shows it as {state.name}{where}. {state.message or ''}" if state else ""
        return child.refusal or self._server_error or said.strip()

    def _read_states(self) -> None:
        if not self._to_read:
            self._to_read.extend(self._followed)
        page: dict[str | None, PoolFlowRun] = {}
        while self._to_read and len(page) < _PAGE:
            if not (child := self._to_read.popleft()).has_ended:
                page[child.id] = child
        if page:
            only = FlowRunFilter.model_validate({"id": {"any_": list(page)}})
            runs = self.prefect.read_flow_runs(flow_run_filter=only, limit=_PAGE)
            found: dict[str | None, FlowRun] = {str(run.id): run for run in runs}
            for id_, child in page.items():
                child.run = found.get(id_)
                if child.run is None:  # deleted, perhaps with the whole database
                    child.id = None

    def _post(self, path: Any, body: Any) -> Any:
        return self.prefect.request("POST", path, json=body).json()

    @contextlib.contextmanager
    def tolerating_errors(self) -> Iterator[None]:
        before, message = self._server_error, ""
        try:
            yield
        except _SERVER_ERRORS as error:
            if (message := _explain(error)) != before:
                logger.warning("%s", message)
        finally:
            self._server_error = message


def _explain(error: Exception) -> str:
    if isinstance(error, ObjectNotFound):
        return "Its deployment is missing. Run `rollyard deploy`."
    if isinstance(error, httpx.HTTPStatusError):
        return _answer(error.response.text or error.response.reason_phrase)
    return "Prefect's server does not answer."


def _answer(text: str | None) -> str:
    return f"Prefect's server answers: {text[:300]}" if text else ""


@dataclass
class _LogReader:
    """Yields each log line once. It reads the recent ones again, since some arrive late."""

    client: SyncPrefectClient
    level: int
    since: datetime | None
    _offset: int = 0
    _seen: dict[UUID, datetime] = field(default_factory=dict)

    def read(self, flow_runs: list[str], to_the_end: bool) -> Iterator[Log]:
        only: dict[str, Any] = {"flow_run_id": {"any_": flow_runs}, "level": {"ge_": self.level}}
        if self.since:
            only["timestamp"] = {"after_": self.since}
        if to_the_end:
            self._offset = 0
        while True:
            page = self.client.read_logs(LogFilter(**only), limit=_PAGE, offset=self._offset)
            self._offset += len(page)
            for log in page:
                if log.id not in self._seen:
                    self._seen[log.id] = log.timestamp
                    yield log
            if len(page) < _PAGE:
                self._start_again()
            if len(page) < _PAGE or not to_the_end:
                return

    def _start_again(self) -> None:
        self._offset = 0
        if self._seen:
            since = min(max(self._seen.values()), now()) - _LATENESS
            self.since = since = max(since, self.since or since)
            self._seen = {id_: time for id_, time in self._seen.items() if time >= since}


def _relay(log: Log, child: PoolFlowRun) -> None:
    """Logs Rollyard's lines here, and of Prefect's own lines only its workers' warnings."""
    if log.name.startswith("rollyard"):
        logger.log(log.level, "[%s] %s", child.label, log.message)
    elif log.level >= logging.WARNING and log.name not in _ENGINE_LOGGERS:
        child.worker_warning = log
        if log.message.startswith(_WORKER_GIVES_UP):
            child.given_up_at = log.timestamp
        logger.warning("[%s] %s", child.label, _last_line(log))


def _last_line(log: Log) -> str:
    return log.message.strip().rpartition("\n")[2]
