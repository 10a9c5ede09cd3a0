"""Prefill: demonstrations and random play, for a replay, statistics and a baseline."""

import itertools
import logging
import time
from collections.abc import Sequence

from rollyard.core.errors import InputError, Interrupted
from rollyard.core.protocols import Episode
from rollyard.infra.stores import Store
from rollyard.tasks.evaluation.players import Players, prefill_episode_specs, prefill_player
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.players.policy_sources import PolicySource, find_policy_source
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import Ref, Stored, commit, write_files
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.records.imported_episodes import (
    EpisodeSource,
    checked_episodes,
    find_episodes,
    obeys_masks,
)
from rollyard.tasks.records.manifests import EPISODES, Chunk, Prefill
from rollyard.tasks.records.scores import Score
from rollyard.tasks.training.demonstrations import EPISODES_KEY, POLICY_KEY, about, changed_sources

logger = logging.getLogger(__name__)
_CHUNK_BYTES = 64 * 2**20
_CHUNK_EPISODES = 2000
_BASELINE_EPISODES = 20


def prefill(job: Job) -> Ref:
    """Imports episodes, and plays until `prefill.steps` frames are stored."""
    folder, config = job.run.folder / "prefill", job.config.prefill
    if done := job.done(folder, Prefill):
        return done.ref
    # Planning has compared the variables, of which a group's member has only copies.
    if changed := changed_sources(job.run, with_variables=False):
        raise InputError(f"{', '.join(changed)} is not as when the run began. Add --fresh.")

    with about(EPISODES_KEY):
        imported = _import(job, folder, find_episodes(config.episodes)) if config.episodes else []
    names = [chunk.folder.name for chunk in imported]
    if config.policy:
        with about(POLICY_KEY):
            source = find_policy_source(config.policy, job.run.folder.parent)
            played, frames, score = _play(job, folder, source, 0)
        if score.mean_return is not None:
            logger.info("%s returns %.5g.", config.policy, score.mean_return)
    else:
        # However many frames are imported, they use up no more of `steps` than random play would.
        frames = min(sum(chunk.manifest.frames for chunk in imported), config.steps)
        played, frames, score = _play(job, folder, None, frames)
    demonstrations = names + played if config.policy else names
    baseline = _random_score(job) if demonstrations else score
    if baseline.mean_return is not None:
        logger.info("Random play returns %.5g.", baseline.mean_return)
    chunks = names + played
    manifest = Prefill(
        chunks=chunks, demonstrations=demonstrations, frames=frames, baseline=baseline
    )
    return commit(folder, manifest).ref


def _import(job: Job, folder: Store, source: EpisodeSource) -> list[Stored[Chunk]]:
    chunks, count = [], 0
    while count < len(source):
        place = folder / f"imported-{count:09d}"
        chunk = job.done(place, Chunk)
        if chunk is None:
            episodes, size = [], 0
            for steps in checked_episodes(source, count, job.spaces):
                job.tick()
                episodes.append({"steps": steps})
                size += sum(array.nbytes for array in steps.values())
                if size > _CHUNK_BYTES or len(episodes) == _CHUNK_EPISODES:
                    break
            decisions = sum(len(episode["steps"]["reward"]) for episode in episodes)
            chunk = _commit_chunk(job, place, episodes, decisions * job.config.env.action_repeat)
        chunks.append(chunk)
        count += chunk.manifest.episodes
        report(Progress("import", count, len(source)))
    return chunks


def _play(
    job: Job, folder: Store, source: PolicySource | None, frames: int
) -> tuple[list[str], int, Score]:
    """Play on from `frames`. Returns the chunks' names, the frames in all, and the score."""
    chunks: list[str] = []
    episodes: list[Episode] = []
    players = Players(job, prefill_player, source)
    while frames < job.config.prefill.steps:
        place = folder / f"{len(episodes):09d}"
        chunk = job.done(place, Chunk) or _play_chunk(job, players, place, len(episodes), frames)
        chunks.append(place.name)
        frames += chunk.manifest.frames
        for episode in array_trees.unpack(chunk.read(EPISODES)):
            del episode["steps"]
            episodes.append(episode)
    players.close()
    return chunks, frames, Score.of([episode for episode in episodes if not episode["capped"]])


def _random_score(job: Job) -> Score:
    """Play a baseline beside demonstrations. Its steps are neither stored nor counted."""
    players = Players(job, prefill_player)
    specs = itertools.islice(prefill_episode_specs(job.config.seed), _BASELINE_EPISODES)
    episodes = []
    for episode in players.play_for(specs, job.config.prefill.steps):
        del episode["steps"]
        episodes.append(episode)
    players.close()
    return Score.of([episode for episode in episodes if not episode["capped"]])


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
            if not obeys_masks(episode["steps"], job.spaces):
                raise InputError("it has taken an action that the mask forbids.")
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
