"""Steps as Prefect tasks."""

from collections.abc import Callable

from prefect import task

from rollyard.tasks.job import Job
from rollyard.tasks.records.record import Ref


def as_task(step: Callable[..., Ref], job: Job) -> Callable[..., Ref]:
    """A task whose inputs and result are references, and which persists the result as JSON.

    Every task run has a key of its own, so Prefect's cache never answers for a step, which knows
    that it is done by its own manifest. (With `NO_CACHE`, Prefect would persist nothing.)
    """
    name = step.__name__

    @task(
        name=name,
        description=step.__doc__,
        persist_result=True,
        result_serializer="json",
        result_storage_key=name + "-{task_run.id}.json",
    )
    def perform(*inputs: Ref) -> Ref:
        job.watchdog.activity = f"The {name} step"
        job.tick()
        return step(job, *inputs)

    return perform
