"""Evaluate: frozen episodes, on seeds that training never uses."""

import logging

from rollyard.core.protocols import Arrays
from rollyard.core.seeds import Purpose
from rollyard.infra.stores import Store
from rollyard.tasks.dependencies.change_monitor import Monitor
from rollyard.tasks.evaluation import action_check
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.evaluation.played_episodes import PlayedEpisodes, keeping_episodes
from rollyard.tasks.evaluation.scoring import score_weights
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records import array_trees, metrics
from rollyard.tasks.records.commits import Ref, Stored, commit, write_files
from rollyard.tasks.records.manifests import PROBE, RECORDING, WEIGHTS, Checkpoint, Evaluation

logger = logging.getLogger(__name__)


def evaluate(job: Job, checkpoint: Ref) -> Ref:
    """Scores a checkpoint's policy on the evaluation episodes."""
    trained = job.open(checkpoint, Checkpoint)
    job.warm(Monitor).check(job.warm(warm_evaluation_envs).envs)
    folder = job.run.folder / "evaluations" / job.round_name(trained.manifest)
    evaluation = job.done(folder, Evaluation)
    if not evaluation:
        with keeping_episodes(job, "evaluate", folder.name) as played:
            evaluation = commit(folder, _play(job, trained, folder, played))

    step = trained.manifest.step
    score = evaluation.manifest.score_under(job.config.evaluation_env.metrics)
    tasks = {f"task_{task.task}": task.means() for task in score.tasks}
    row = metrics.row(step, **metrics.score_groups("evaluation", score), **tasks)
    metrics.publish(job.run.folder, step, [row], "_evaluation")
    shown = ", ".join(f"{name} {text}" for name, text in score.mean_texts().items())
    logger.info("Step %s: %s.", f"{step:,}", shown)
    if score.is_partial(job.config.evaluate.metric) and (note := job.run.why_chosen_by_return()):
        logger.warning("%s", note)
    return evaluation.ref


def _play(
    job: Job, trained: Stored[Checkpoint], folder: Store, played: PlayedEpisodes
) -> Evaluation:
    config, weights = job.config, trained.arrays(WEIGHTS)
    conditions, count = job.run.conditions(), config.evaluate.episodes
    score, added, first = score_weights(
        job, weights, config.seed, Purpose.EVALUATE, count, record=True, played=played
    )
    if job.run.conditions() != conditions:  # it would not repeat
        first = None
    contents: dict[str, bytes | Arrays] = {}
    if added:  # the snapshot acts as the adapted policy does, so the trained one is checked here
        bare, adapted = (config.agent.policy(job.spaces, weights | more) for more in ({}, added))
        action_check.check(bare, trained.read(PROBE), f"The checkpoint at {trained.folder.uri}")
        probe = action_check.record(adapted, action_check.observations(trained.read(PROBE)))
        contents = {WEIGHTS: weights | added, PROBE: probe}
    if episodes := job.warm(Monitor).after_scoring(job.warm(warm_evaluation_envs).envs, first):
        contents[RECORDING] = array_trees.pack(episodes)
    return Evaluation(
        files=write_files(folder, contents, job.attempt),
        step=trained.manifest.step,
        weights_sha256=trained.manifest.weights_sha256,
        conditions=conditions,
        score=score,
        metrics=config.evaluation_env.metrics,
    )
