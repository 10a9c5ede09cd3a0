"""Steps as Prefect tasks, which hand references on through Prefect's result storage."""

import uuid
from collections.abc import Callable

from prefect import task
from prefect.results import ResultStore
from prefect.serializers import JSONSerializer

from rollyard.core.errors import DamagedError
from rollyard.flows.results import RollyardStore
from rollyard.tasks.distributed.mpi import launcher
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records.commits import Ref


class Tasks:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._folder = job.run.folder / "results"
        self._storage = RollyardStore.saved(self._folder)
        self._results = ResultStore(
            result_storage=self._storage, serializer=JSONSerializer(), cache_result_in_memory=False
        )
        self._own: dict[str, Ref] = {}

    def perform(self, step: Callable[..., Ref], input_key: str | None) -> str:
        """Run the step on the result that has this key, and return the key of its own result.

        Every key is new, so Prefect's cache never answers for a step, which knows that it is
        done by its own manifest. (With `NO_CACHE`, Prefect would persist nothing.)
        """
        job, key = self._job, f"{step.__name__}-{uuid.uuid4()}.json"

        @task(
            name=step.__name__,
            description=step.__doc__,
            persist_result=True,
            result_serializer="json",
            result_storage=self._storage,
            result_storage_key=key,
        )
        def run_step(*inputs: Ref) -> Ref:
            job.watchdog.activity = f"The {step.__name__} step"
            job.tick()
            return launcher.perform(job, step, *inputs)

        result = self._own[key] = run_step(*([self._read(input_key)] if input_key else []))
        if self._folder.read(key) is None:  # Prefect only logs that it could not write a result
            self._results.write(result, key)
        return key

    def _read(self, key: str) -> Ref:
        if key in self._own:  # the very object, by which Prefect draws an edge between two tasks
            return self._own[key]
        try:
            result = self._results.read(key).result
            return Ref(uri=result["uri"], sha256=result["sha256"])
        except (ValueError, LookupError, TypeError):
            raise DamagedError(
                f"{self._folder.uri}/{key} is missing or damaged. Run the same command again: "
                "it makes the results anew, and repeats no work."
            ) from None
