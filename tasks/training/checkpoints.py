"""Commits checkpoints to a run's log, and finds the newest that is undamaged."""

import contextlib
import logging

from rollyard.core.errors import DamagedError
from rollyard.envs.portable.file_accesses import Accesses
from rollyard.infra.stores import Store
from rollyard.tasks.dependencies.change_monitor import Monitor
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records import metrics, replay_chunks
from rollyard.tasks.records.commits import Link, Stored, commit
from rollyard.tasks.records.manifests import METRICS, TRAINING, Checkpoint, ReplayTail, Snapshot
from rollyard.tasks.training.stop_rules import stop_rule

logger = logging.getLogger(__name__)


def commit_checkpoint(
    job: Job, folder: Store, checkpoint: Checkpoint, inexact: list[str], accesses: Accesses
) -> Stored[Checkpoint]:
    """Names the checkpoint in the log, which fails after a takeover, and deletes old ones."""
    run = job.run
    stored = commit(folder, checkpoint)
    link = run.link(stored)
    monitored = job.warm(Monitor).compare_files(TRAINING, accesses)
    ends, keep = checkpoint.ends_round, job.config.train.keep
    job.record(lambda s: monitored(s).add_checkpoint(link, ends, keep).mark_inexact(*inexact))
    job.checkpoint = stored

    # Names start with the step. No attempt can still commit one from before the oldest that is
    # kept, so this also clears away what killed attempts left half written.
    pending = {round_.checkpoint.path for round_ in run.state.rounds}
    for name in (run.folder / "checkpoints").names():
        path = f"checkpoints/{name}"
        if path < run.state.checkpoints[0].path and path not in pending:
            run.folder.delete(path)
    if checkpoint.replay and checkpoint.replay.start and (oldest := _oldest_replay(job)):
        replay_chunks.remove_before(run.folder, oldest.start)
    return stored


def recover(job: Job) -> None:
    """Find the newest checkpoint that is whole, and bring the log and the curves in line."""
    run = job.run
    newest = job.checkpoint = _newest_whole(job)
    if newest is None:
        metrics.withdraw_after(run.folder, 0)
        return
    link, links = run.link(newest), run.state.checkpoints
    earlier = [r.checkpoint for r in run.state.rounds if r.checkpoint.path < link.path]
    whole = [link, *(other for other in earlier if _is_whole(job, other))]
    snapshot = run.folder / "snapshots" / job.round_name(newest.manifest)
    is_unfinished = newest.manifest.ends_round and not job.done(snapshot, Snapshot)
    # Where training may end, the rollout needs that round's results from this attempt.
    may_end = stop_rule(job) or (newest.manifest.ends_round and job.config.train.hooks)
    needs_round = bool(is_unfinished or may_end)
    job.record(lambda state: state.recover(links[: links.index(link) + 1], whole, needs_round))
    metrics.withdraw_after(run.folder, newest.manifest.step)
    # The last attempt may have been killed between its commit and this.
    metrics.publish(run.folder, newest.manifest.step, metrics.decode_rows(newest.read(METRICS)))


def _newest_whole(job: Job) -> Stored[Checkpoint] | None:
    links = job.run.state.checkpoints
    for link in reversed(links):
        try:
            stored = job.run.follow(link, Checkpoint).verify()
            # Every kept checkpoint needs the older chunks, so those are only checked as they load.
            oldest = _oldest_replay(job) if stored.manifest.replay else None
            shared = oldest.stop if oldest else 0
            for chunk in replay_chunks.chunks(job.run.folder, stored.manifest.replay, since=shared):
                chunk.verify()
                job.watchdog.beat()
            return stored
        except DamagedError as error:
            if link == links[0]:
                raise DamagedError(
                    f"{error} No other checkpoint is whole. Restore it, or add --fresh."
                ) from None
            logger.warning("%s Falling back to the checkpoint before.", error)
    return None


def _oldest_replay(job: Job) -> ReplayTail | None:
    with contextlib.suppress(DamagedError):
        return job.run.follow(job.run.state.checkpoints[0], Checkpoint).manifest.replay
    return None


def _is_whole(job: Job, link: Link) -> bool:
    try:
        job.run.follow(link, Checkpoint).verify()
    except DamagedError as error:
        logger.warning("%s Its round gets no snapshot.", error)
        return False
    return True
