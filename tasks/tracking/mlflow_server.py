"""The requests that Rollyard makes of an MLflow server, through MLflow's client."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from rollyard.core.secret_detection import masked_text
from rollyard.tasks.tracking.entries import Point, Values
from rollyard.tasks.tracking.messages import Destination, ServerError

T = TypeVar("T")
# A request holds at most 1 MB, and the client splits only by count.
_POINTS_AT_ONCE, _TEXTS_AT_ONCE = 500, 10
_SLOWEST_BYTES_PER_SECOND = 100_000
_SECRET_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")


class MlflowRun(NamedTuple):
    """A run, as the server had it when it was asked."""

    id: str
    status: str
    ended: int | None
    metric_keys: list[str]
    params: dict[str, str]
    tags: dict[str, str]


class MlflowServer:
    """One experiment on a server. A request that fails raises ServerError."""

    def __init__(self, target: Destination, note_waiting: Callable[[float | None], None]) -> None:
        """`note_waiting` gets the seconds that sending a request may take, and None at its end."""
        self._url, self._note_waiting = target.url, note_waiting
        self._client: Any = MlflowClient(target.url)
        self._experiment = self._experiment_id(target.experiment)

    def page_of(self, run_id: str) -> str:
        return f"{self._url}/#/experiments/{self._experiment}/runs/{run_id}"

    def find(self, run_id: str) -> MlflowRun | None:
        """Returns None for a run that is unknown, deleted, or in another experiment."""
        run = self._ask(_unless("RESOURCE_DOES_NOT_EXIST", self._client.get_run), run_id)
        where = run and (run.info.experiment_id, run.info.lifecycle_stage)
        return _described(run) if where == (self._experiment, "active") else None

    def search(self, tag: str, value: str) -> list[MlflowRun]:
        runs = self._ask(self._client.search_runs, [self._experiment], f"tags.`{tag}` = '{value}'")
        return [_described(run) for run in runs]

    def create(self, name: str, started: int, tags: Mapping[str, str]) -> MlflowRun:
        return _described(self._ask(self._client.create_run, self._experiment, started, tags, name))

    def delete(self, run: MlflowRun) -> None:
        self._ask(self._client.delete_run, run.id)

    def points(self, run: MlflowRun) -> set[Point]:
        return {
            Point(key, metric.step, metric.timestamp)
            for key in run.metric_keys
            for metric in self._ask(self._client.get_metric_history, run.id, key)
        }

    def add_values(self, run: MlflowRun, values: Values) -> None:
        found = [Metric(p.key, value, p.timestamp, p.step) for p, value in values.items()]
        for batch in _batches(found, _POINTS_AT_ONCE):
            self._ask(self._client.log_batch, run.id, metrics=batch, synchronous=True)

    def add_params(self, run: MlflowRun, params: Mapping[str, str]) -> None:
        new = [Param(key, text) for key, text in params.items() if key not in run.params]
        for batch in _batches(new, _TEXTS_AT_ONCE):
            self._ask(self._client.log_batch, run.id, params=batch, synchronous=True)

    def set_tags(self, run: MlflowRun, tags: Mapping[str, str]) -> None:
        changed = [RunTag(key, text) for key, text in tags.items() if run.tags.get(key) != text]
        for batch in _batches(changed, _TEXTS_AT_ONCE):
            self._ask(self._client.log_batch, run.id, tags=batch, synchronous=True)

    def delete_tag(self, run: MlflowRun, key: str) -> None:
        self._ask(_unless("RESOURCE_DOES_NOT_EXIST", self._client.delete_tag), run.id, key)

    def set_status(self, run: MlflowRun, status: str, since: int) -> None:
        if status in ("SCHEDULED", "RUNNING"):
            if status != run.status:
                self._ask(self._client.update_run, run.id, status)
        elif (status, since) != (run.status, run.ended):
            self._ask(self._client.set_terminated, run.id, status, since)

    def rename(self, run: MlflowRun, name: str) -> None:
        self._ask(self._client.update_run, run.id, name=name)

    def upload(self, run: MlflowRun, name: str, data: bytes) -> None:
        with tempfile.TemporaryDirectory(prefix="rollyard-file-") as folder:
            (path := Path(folder, name)).write_bytes(data)
            self._note_waiting(len(data) / _SLOWEST_BYTES_PER_SECOND)
            try:
                self._client.log_artifact(run.id, str(path))
            except Exception as error:  # each kind of artifact store has errors of its own
                raise self._failure(f"did not take {name}", error) from None
            finally:
                self._note_waiting(None)

    def _experiment_id(self, name: str) -> str:
        if not (found := self._ask(self._client.get_experiment_by_name, name)):
            self._ask(_unless("RESOURCE_ALREADY_EXISTS", self._client.create_experiment), name)
            found = self._ask(self._client.get_experiment_by_name, name)
        if not found or found.lifecycle_stage != "active":
            raise ServerError(
                f"MLflow at {self._url} has deleted the experiment {name}. Restore it there, or "
                "name another experiment."
            )
        return str(found.experiment_id)

    def _ask(self, request: Callable[..., T], *arguments: Any, **options: Any) -> T:
        self._note_waiting(0)
        try:
            return request(*arguments, **options)
        except MlflowException as error:
            raise self._failure("cannot be used", error) from None
        finally:
            self._note_waiting(None)

    def _failure(self, problem: str, error: BaseException) -> ServerError:
        """The innermost error names the cause, such as a refused connection."""
        while inner := error.__cause__ or error.__context__:
            error = inner
        secrets = [os.environ[name] for name in _SECRET_VARIABLES if name in os.environ]
        cause = " ".join(masked_text(str(error) or repr(error), secrets).split())[:300]
        return ServerError(f"MLflow at {self._url} {problem}: {cause.rstrip('.')}.")


def _unless(error_code: str, request: Callable[..., T]) -> Callable[..., T | None]:
    """Makes a request return None in place of this error."""

    def tolerant(*arguments: Any) -> T | None:
        try:
            return request(*arguments)
        except MlflowException as error:
            if error.error_code != error_code:
                raise
            return None

    return tolerant


def _described(run: Any) -> MlflowRun:
    info, data = run.info, run.data
    keys = list(data.metrics)
    return MlflowRun(info.run_id, info.status, info.end_time, keys, data.params, data.tags)


def _batches(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
