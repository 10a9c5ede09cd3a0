"""Being one of a run's jobs."""

from rollyard.core.libraries import importing
from rollyard.flows.executor import PrefectExecutor
from rollyard.flows.flow_run_states import watching_cancel_button
from rollyard.flows.logs import logging_prints
from rollyard.flows.pipeline import run_rounds
from rollyard.infra.mpi.launcher import require_launcher
from rollyard.tasks.dependencies import bundles, pool_checks
from rollyard.tasks.distributed.actors.pool_job import run_actor
from rollyard.tasks.jobs.job import open_job
from rollyard.tasks.runs.run import RunHandle, open_run_handle


def perform(handle: RunHandle) -> None:
    """The steps that are placed with it."""
    run = open_run_handle(handle)
    pool_checks.require_in_sight(run.folder)
    pool_checks.require_release(run.state.release)
    with (
        bundles.working_in(bundles.bundle_of(run)),
        logging_prints(run.config),
        open_job(run, run.claim_job(handle["attempt"])) as job,
        watching_cancel_button(job),
    ):
        require_launcher(job.config.rank_keys(job.steps, pooled=True))
        with importing():
            doubts = pool_checks.require_same_environment(job.run, "prefill" in job.steps)
            if "train" in job.steps and not job.ranks("train"):
                job.config.agent.preload()
        job.record(lambda state: state.mark_inexact(*doubts))
        if job.actor is None:
            run_rounds(job, PrefectExecutor(job))
        else:
            run_actor(job, job.actor)
