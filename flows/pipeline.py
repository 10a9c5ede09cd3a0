"""The pipeline: prefill, rounds of train → evaluate → snapshot, then rollout."""

from prefect import flow

from rollyard.flows.artifacts import showing
from rollyard.flows.steps import as_task
from rollyard.tasks.job import open_job
from rollyard.tasks.records.record import Ref
from rollyard.tasks.runs.admission import Ticket
from rollyard.tasks.steps.evaluate import evaluate
from rollyard.tasks.steps.prefill import prefill
from rollyard.tasks.steps.rollout import rollout
from rollyard.tasks.steps.snapshot import snapshot
from rollyard.tasks.steps.train import train
from rollyard.tasks.stopping import stop_rule


@flow(name="rollyard", result_serializer="json", persist_result=True)
def pipeline(ticket: Ticket) -> Ref:
    """Train a policy, keep its best snapshot, and score that on fresh episodes."""
    with open_job(ticket) as job, showing(job) as artifacts:
        latest = as_task(prefill, job)()
        while True:
            checkpoint = as_task(train, job)(latest)
            evaluation = as_task(evaluate, job)(checkpoint)
            latest = as_task(snapshot, job)(evaluation)
            artifacts.show_curve()
            if stop_rule(job):
                break
        result = as_task(rollout, job)(latest)
        artifacts.show_summary()
        return result
