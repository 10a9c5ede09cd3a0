"""A run's jobs without Prefect: the real loop, with the direct executor."""

from rollyard.api import training
from rollyard.flows import pipeline
from rollyard.infra.stores import open_store
from rollyard.tasks.jobs.job import open_job
from rollyard.tasks.planning.claim import claim
from rollyard.tasks.runs.run import open_run_handle
from tests.support.direct import DirectExecutor
from tests.support.pipelines import TOY


def claimed(store, *overrides, **options):
    return claim(
        training.plan_run([*TOY, *overrides], None, open_store(store), False, False), **options
    )


def work(handle, spec=None):
    """As the parent, or as the job that claims this spec."""
    run = open_run_handle(handle)
    with open_job(run, run.claim_job(spec.id) if spec else handle["attempt"]) as job:
        pipeline.run_rounds(job, DirectExecutor(job))
