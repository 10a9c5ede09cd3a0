"""Prefill: imported episodes and random play, for a replay, statistics and a baseline."""

import logging
import time
from collections.abc import Sequence

from rollyard.core.errors import Interrupted
from rollyard.core.protocols import Episode
from rollyard.infra.stores import Store
from rollyard.tasks.evaluation.players import Players, prefill_episode_specs, random_player
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import Ref, Stored, commit, write_files
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.records.imported_episodes import episode_files, read_episodes
from rollyard.tasks.records.manifests import EPISODES, Chunk, Prefill
from rollyard.tasks.records.scores import Score

logger = logging.getLogger(__name__)
_CHUNK_BYTES = 64 * 2**20
_CHUNK_EPISODES = 2000


def prefill(job: Job) -> Ref:
    """Imports episodes, and plays at random until `prefill.steps` frames are stored."""
    folder = job.run.folder / "prefill"
    if done := job.done(folder, Prefill):
        return done.ref

    imported = _import(job, folder)
    chunks = [chunk.folder.name for chunk in imported]
    episodes: list[Episode] = []
    # However many frames are imported, they use up no more of `steps` than random play would.
    frames = min(sum(chunk.manifest.frames for chunk in imported), job.config.prefill.steps)
    players = Players(job, random_player)
    while frames < job.config.prefill.steps:
        place = folder / f"{len(episodes):09d}"
        chunk = job.done(place, Chunk) or _play_chunk(job, players, place, len(episodes), frames)
        chunks.append(place.name)
        frames += chunk.manifest.frames
        for episode in array_trees.unpack(chunk.read(EPISODES)):
            del episode["steps"]
            episodes.append(episode)
    players.close()
    baseline = Score.of([episode for episode in episodes if not episode["capped"]])
    if baseline.mean_return is not None:
        logger.info("Random play returns %.5g.", baseline.mean_return)
    return commit(folder, Prefill(chunks=chunks, frames=frames, baseline=baseline)).ref


def _import(job: Job, folder: Store) -> list[Stored[Chunk]]:
    source, chunks, count = job.config.prefill.episodes, [], 0
    names = episode_files(source) if source else []
    while source and count < len(names):
        place = folder / f"imported-{count:09d}"
        chunk = job.done(place, Chunk)
        if chunk is None:
            episodes, size = [], 0
            for steps in read_episodes(source, names[count:], job.spaces):
                job.tick()
                episodes.append({"steps": steps})
                size += sum(array.nbytes for array in steps.values())
                if size > _CHUNK_BYTES or len(episodes) == _CHUNK_EPISODES:
                    break
            decisions = sum(len(episode["steps"]["reward"]) for episode in episodes)
            chunk = _commit_chunk(job, place, episodes, decisions * job.config.env.action_repeat)
        chunks.append(chunk)
        count += chunk.manifest.episodes
        report(Progress("import", count, len(names)))
    return chunks


def _play_chunk(
    job: Job, players: Players, folder: Store, first: int, frames: int
) -> Stored[Chunk]:
    """Play from episode `first` on, until it is time to save."""
    config = job.config
    goal = config.prefill.steps
    due = time.monotonic() + config.train.checkpoint_seconds
    episodes: list[Episode] = []
    played = size = 0
    try:
        for episode in players.play_for(prefill_episode_specs(config.seed, first), goal - frames):
            episodes.append(episode)
            played += episode["outcome"]["frames"]
            size += sum(array.nbytes for array in episode["steps"].values())
            report(Progress("prefill", frames + played, goal))
            if size > _CHUNK_BYTES or len(episodes) == _CHUNK_EPISODES or time.monotonic() > due:
                break
    except Interrupted:
        if not episodes:
            raise
        _commit_chunk(job, folder, episodes, played)
        raise  # at once: ranks may be half way through a call
    return _commit_chunk(job, folder, episodes, played)


def _commit_chunk(
    job: Job, folder: Store, episodes: Sequence[object], frames: int
) -> Stored[Chunk]:
    files = write_files(folder, {EPISODES: array_trees.pack(episodes)}, job.attempt)
    chunk = commit(folder, Chunk(files=files, episodes=len(episodes), frames=frames))
    job.note_progress()
    return chunk
