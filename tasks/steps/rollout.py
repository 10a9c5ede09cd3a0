"""Rollout: the best snapshot on fresh seeds, for a score that its selection has not inflated."""

import logging

from rollyard.core.errors import DamagedError
from rollyard.tasks.dependencies.change_monitor import Monitor
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.evaluation.played_episodes import keeping_episodes
from rollyard.tasks.evaluation.rollouts import roll_out
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records.commits import Ref, Stored, digest, load
from rollyard.tasks.records.manifests import Rollout, Snapshot

logger = logging.getLogger(__name__)


def rollout(job: Job, last_snapshot: Ref) -> Ref:
    """Plays the best snapshot on fresh episodes, and completes the run."""
    config, best = job.config, _best(job)
    step = job.open(last_snapshot, Snapshot).manifest.step
    # Keys that are not in use are left out, so that a new release's keys rename no rollout.
    keys = config.unplaced()["rollout"].items()
    rules = {key: value for key, value in keys if value is not None and value is not False}
    settings = [best.folder.name, rules, config.evaluation_env.model_dump()["metrics"]]
    settings += filter(None, [job.run.state.changes])
    folder = job.run.folder / "rollouts" / f"{step:012d}-{digest(settings)[:8]}"
    stored = job.done(folder, Rollout)
    if not stored:
        with keeping_episodes(job, "rollout", folder.name) as played:
            stored = roll_out(
                job,
                best,
                folder,
                seed=config.seed,
                episodes=config.rollout.episodes,
                videos=config.rollout.videos,
                below=job.attempt,
                rules=config.evaluate,
                kept=played,
            )
    job.warm(Monitor).check(job.warm(warm_evaluation_envs).envs)
    link = job.run.link(stored)
    job.record(lambda state: state.complete(link))
    return stored.ref


def _best(job: Job) -> Stored[Snapshot]:
    ranking, metric = job.run.ranking(), job.config.evaluate.metric
    if note := job.run.why_chosen_by_return():
        logger.warning("%s", note)
    elif lacking := [n for n, s in job.run.scores(ranking).items() if not s.reported.get(metric)]:
        logger.warning(
            "%d of %d snapshots were evaluated without %s, so they rank last, and by return.",
            *(len(lacking), len(ranking), metric),
        )
    for name in ranking:
        try:
            return load(job.run.folder / "snapshots" / name, Snapshot).verify()
        except DamagedError as error:
            logger.warning("%s Falling back to the next best snapshot.", error)
    raise DamagedError(f"{job.run.name} has no snapshot that is whole.")
