"""The pipeline: prefill, rounds of train → evaluate → snapshot, then rollout.

Every process of a run walks this same loop, and performs the steps that are placed with it.
"""

from rollyard.flows.artifacts import showing
from rollyard.flows.cancel_button import heeding_the_button
from rollyard.flows.logs import logging_to_prefect
from rollyard.flows.placement.supervisor import supervising
from rollyard.flows.steps import Tasks
from rollyard.tasks.distributed.actors.pool_job import run_actor
from rollyard.tasks.jobs import signals
from rollyard.tasks.jobs.job import Job, open_job
from rollyard.tasks.runs.run import RunHandle, open_run_handle
from rollyard.tasks.steps.evaluate import evaluate
from rollyard.tasks.steps.prefill import prefill
from rollyard.tasks.steps.rollout import rollout
from rollyard.tasks.steps.scheduler import Scheduler
from rollyard.tasks.steps.snapshot import snapshot
from rollyard.tasks.steps.train import train


def run_rounds(job: Job) -> None:
    if job.actor is not None:
        run_actor(job, job.actor)
        return
    scheduler, tasks = Scheduler(job), Tasks(job)
    while scheduler.has_more():
        for step in (prefill, train, evaluate, snapshot, rollout):
            if turn := scheduler.turn(step.__name__):
                scheduler.hand_on(turn, tasks.perform(step, turn.input))


def run_pipeline(handle: RunHandle) -> None:
    """Be a run's parent: start and watch its jobs, and perform the steps that have no pool."""
    run, attempt = open_run_handle(handle), handle["attempt"]
    with (
        signals.deferred(),
        logging_to_prefect(),
        showing(run),
        supervising(run, attempt),
        open_job(run, attempt) as job,
        heeding_the_button(job),
    ):
        run_rounds(job)
