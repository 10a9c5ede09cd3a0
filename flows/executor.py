"""The executor, which runs a step's task and hands its result on to the next step."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from prefect import Task, states
from prefect.results import ResultStore
from prefect.serializers import JSONSerializer

from rollyard.core.errors import DamagedError, Interrupted, SupersededError
from rollyard.flows.results import RollyardStore
from rollyard.tasks.jobs import signals
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records.commits import Ref


class Executor(Protocol):
    """Results are kept by key, where every job of the run can read them."""

    def running(
        self, task: Task[..., Ref], result_key: str
    ) -> contextlib.AbstractContextManager[Callable[..., Ref]]:
        """Gives the function that runs the task once."""

    def keep(self, key: str, result: Ref) -> None:
        """Makes sure that `read` finds the result."""

    def read(self, key: str) -> Ref: ...


class PrefectExecutor:
    """Runs steps as task runs, whose results Prefect persists in the run's `results/`."""

    def __init__(self, job: Job) -> None:
        self._folder = job.run.folder / "results"
        self._storage = RollyardStore.saved(self._folder)
        self._results = ResultStore(
            result_storage=self._storage, serializer=JSONSerializer(), cache_result_in_memory=False
        )
        self._own_results: dict[str, Ref] = {}

    def running(
        self, task: Task[..., Ref], result_key: str
    ) -> contextlib.AbstractContextManager[Callable[..., Ref]]:
        # Every key is new, so Prefect's cache never answers for a step, which knows by its own
        # manifest whether it is done. With `NO_CACHE`, Prefect would persist nothing.
        prepared = task.with_options(
            persist_result=True,
            result_serializer="json",
            result_storage=self._storage,
            result_storage_key=result_key,
        )
        return _cancelled_when_stopped(prepared)

    def keep(self, key: str, result: Ref) -> None:
        self._own_results[key] = result
        if self._folder.read(key) is None:  # Prefect only logs that it could not write a result
            self._results.write(result, key)

    def read(self, key: str) -> Ref:
        if key in self._own_results:  # Prefect links two tasks by the identity of this object
            return self._own_results[key]
        try:
            result = self._results.read(key).result
            return Ref(uri=result["uri"], sha256=result["sha256"])
        except (ValueError, LookupError, TypeError):
            raise DamagedError(
                f"{self._folder.uri}/{key} is missing or damaged. Run the same command again: "
                "it makes the results anew, and repeats no work."
            ) from None


@contextlib.contextmanager
def _cancelled_when_stopped(task: Task[..., Ref]) -> Iterator[Callable[..., Ref]]:
    """A step that is told to stop ends its task run as Cancelled, and then raises as usual.

    An error that passed through Prefect would show as a failed task run, with a traceback.
    """
    step, stops = task.fn, list[Exception]()

    @functools.wraps(step)
    def catching(*inputs: Ref, **named: Ref) -> Any:
        try:
            return step(*inputs, **named)
        except Exception as error:
            if not isinstance(stop := signals.explaining(error), Interrupted | SupersededError):
                raise
            stops.append(stop)
            logging.getLogger("prefect.task_runs").addFilter(_cancel_is_no_error)
            return states.Cancelled(message=str(stop))

    task.fn = catching
    yield task
    if stops:
        raise stops.pop()


def _cancel_is_no_error(record: logging.LogRecord) -> bool:
    if record.getMessage().startswith("Finished in state Cancelled"):
        record.levelno, record.levelname = logging.INFO, "INFO"
    return True
