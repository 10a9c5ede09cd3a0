"""Evaluate: frozen episodes, on seeds that training never uses."""

import logging

from rollyard.core.seeds import Purpose
from rollyard.tasks.arena import job_arena
from rollyard.tasks.job import Job
from rollyard.tasks.records import metrics, trees
from rollyard.tasks.records.manifests import WEIGHTS, Checkpoint, Evaluation
from rollyard.tasks.records.record import Ref, Stored, commit

logger = logging.getLogger(__name__)


def evaluate(job: Job, checkpoint: Ref) -> Ref:
    trained = job.open(checkpoint, Checkpoint)
    folder = job.run.folder / "evaluations" / job.round_name(trained.manifest)
    evaluation = job.done(folder, Evaluation) or commit(folder, _play(job, trained))

    step, means = trained.manifest.step, evaluation.manifest.score.means()
    metrics.publish(job.run.folder, step, [metrics.row(step, evaluation=means)], "_evaluation")
    shown = ", ".join(f"{name} {value:.5g}" for name, value in means.items())
    logger.info("Step %s: %s.", f"{step:,}", shown)
    return evaluation.ref


def _play(job: Job, trained: Stored[Checkpoint]) -> Evaluation:
    config = job.config
    policy = config.agent.policy(job.spaces, trees.unpack_arrays(trained.read(WEIGHTS)))
    arena = job.warm(job_arena)
    return Evaluation(
        step=trained.manifest.step,
        weights_sha256=trained.manifest.weights_sha256,
        conditions=job.run.conditions(),
        score=arena.score(policy, config.seed, Purpose.EVALUATE, config.evaluate.episodes),
    )
