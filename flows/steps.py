"""Steps as Prefect tasks."""

from collections.abc import Callable

from prefect import task
from prefect.cache_policies import NO_CACHE

from rollyard.tasks.job import Job
from rollyard.tasks.records.record import Ref


def as_task(step: Callable[..., Ref], job: Job) -> Callable[..., Ref]:
    """A task whose inputs and result are references, and which persists the result as JSON.

    Prefect's cache is off: a step knows that it is done by its own manifest in the store.
    """
    name = step.__name__

    @task(
        name=name,
        description=step.__doc__,
        cache_policy=NO_CACHE,
        persist_result=True,
        result_serializer="json",
        result_storage_key=name + "-{task_run.id}.json",
    )
    def perform(*inputs: Ref) -> Ref:
        job.watchdog.activity = f"The {name} step"
        job.tick()
        return step(job, *inputs)

    return perform
