"""The pipeline: prefill, then rounds of train → evaluate → snapshot, then rollout.

Every process of a run goes through the same loop, and executes the steps that are placed with it.
`tasks/steps/scheduler.py` says what each step takes, waits for and leaves.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import MethodType

from prefect import flow, task

from rollyard.flows.artifacts import showing
from rollyard.flows.errors_and_cancellation import catching_errors, watching_cancel_button
from rollyard.flows.executor import Executor, PrefectExecutor
from rollyard.flows.logs import logging_to_prefect
from rollyard.flows.work_pools.supervisor import supervising
from rollyard.tasks.distributed.mpi.launcher import on_ranks
from rollyard.tasks.jobs import signals
from rollyard.tasks.jobs.job import Job, open_job
from rollyard.tasks.records.commits import Ref
from rollyard.tasks.runs.run import RunHandle, open_run_handle
from rollyard.tasks.steps.evaluate import evaluate
from rollyard.tasks.steps.prefill import prefill
from rollyard.tasks.steps.rollout import rollout
from rollyard.tasks.steps.scheduler import Scheduler
from rollyard.tasks.steps.snapshot import snapshot
from rollyard.tasks.steps.train import train
from rollyard.tasks.tracking.live import tracking


@flow(name="rollyard", flow_run_name="{handle[run]}", persist_result=False)
def pipeline(handle: RunHandle) -> object:
    """Train a policy, keep its best snapshot, and score that on fresh episodes."""
    with catching_errors() as outcome, open_parent_job(handle) as job:
        run_rounds(job, PrefectExecutor(job))
    return outcome.error_state


def run_rounds(job: Job, executor: Executor) -> None:
    """Executes each of the job's steps whenever it is ready, until none has work left."""
    scheduler = Scheduler(job)
    tasks = [task(_bind(step, job)) for step in (prefill, train, evaluate, snapshot, rollout)]
    while scheduler.has_more():
        for step_task in tasks:
            if step := scheduler.start(step_task.name):
                with executor.running(step_task, step.result_key) as execute:
                    result = execute(*map(executor.read, step.input_keys))
                executor.keep(step.result_key, result)
                scheduler.finish(step)


@contextlib.contextmanager
def open_parent_job(handle: RunHandle) -> Iterator[Job]:
    """Opens the job for the steps that have no pool. Meanwhile, jobs on pools are supervised."""
    run, attempt = open_run_handle(handle), handle["attempt"]
    with (
        signals.deferred(),
        logging_to_prefect(),
        tracking(run),
        showing(run),
        supervising(run, attempt),
        open_job(run, attempt) as job,
        watching_cancel_button(job),
    ):
        yield job


def _bind(step: Callable[..., Ref], job: Job) -> Callable[..., Ref]:
    """Gives a step its job, and its ranks if it has any.

    The job is no parameter of the task, since Prefect's graph repeats an edge for each parameter.
    """
    return MethodType(on_ranks(step) if job.ranks(step.__name__) else step, job)
