"""Which checkpoints count: committing one, and finding the newest that is whole."""

import logging

from rollyard.core.errors import DamagedError
from rollyard.infra.stores import Store
from rollyard.tasks.job import Job
from rollyard.tasks.records import metrics
from rollyard.tasks.records.manifests import METRICS, Checkpoint
from rollyard.tasks.records.record import Stored, commit
from rollyard.tasks.runs.resumption import current_inputs

logger = logging.getLogger(__name__)


def commit_checkpoint(
    job: Job, folder: Store, checkpoint: Checkpoint, inexact: list[str]
) -> Stored[Checkpoint]:
    """A checkpoint counts once the log names it; that fails if the run has been taken over."""
    run = job.run
    stored = commit(folder, checkpoint)
    kept = [*run.state.checkpoints, run.link(stored)][-job.config.train.keep :]
    inputs = run.state.inputs if run.state.checkpoints else _unwritten_inputs(job)
    run.record(checkpoints=kept, inexact=inexact, inputs=inputs)
    job.checkpoint = stored

    # Names start with the step. No attempt can still commit one from before the oldest that is
    # kept, so this also clears away what killed attempts left half written.
    checkpoints, oldest = run.folder / "checkpoints", (run.folder / kept[0].path).name
    for name in checkpoints.names():
        if name < oldest:
            checkpoints.delete(name)
    return stored


def recover(job: Job) -> Stored[Checkpoint] | None:
    """The newest checkpoint that is whole, with the curves brought in line with it."""
    run = job.run
    links = run.state.checkpoints
    for index in reversed(range(len(links))):
        try:
            stored = run.follow(links[index], Checkpoint).verify()
        except DamagedError as error:
            if index == 0:
                raise DamagedError(
                    f"{error} No other checkpoint is whole. Restore it, or add --fresh."
                ) from None
            logger.warning("%s Falling back to the checkpoint before.", error)
            continue
        if index < len(links) - 1:
            run.record(checkpoints=links[: index + 1])
        step = stored.manifest.step
        metrics.withdraw_after(run.folder, step)
        # The last attempt may have been killed between its commit and this.
        metrics.publish(run.folder, step, metrics.decode_rows(stored.read(METRICS)))
        return stored
    metrics.withdraw_after(run.folder, 0)
    return None


def _unwritten_inputs(job: Job) -> dict[str, str]:
    """A file that has changed by the first checkpoint is one that the environment writes."""
    inputs = job.run.state.inputs
    unchanged = dict(inputs.items() & current_inputs(job.run).items())
    for path in sorted(inputs.keys() - unchanged):
        logger.info("%s changes while the run goes on, so it is not tracked as an input.", path)
    return dict(sorted(unchanged.items()))
