"""Keeps the episodes of an unfinished evaluation or rollout, so that a rerun plays the rest."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

from rollyard.core.errors import DamagedError, EnvError, RollyardError, StoreError
from rollyard.envs.portable import file_accesses
from rollyard.tasks.dependencies.change_monitor import Monitor
from rollyard.tasks.dependencies.env_dependencies import scoring_key
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import commit, digest, find, write_files
from rollyard.tasks.records.manifests import EPISODES, PLAYED_FOLDER, Chunk

logger = logging.getLogger(__name__)
_SAVE_SECONDS = 5


class PlayedEpisodes:
    """The episodes so far, in order. Outside a run, they are kept only in memory."""

    def __init__(self) -> None:
        self.episodes: list[Any] = []

    def add(self, episode: Any) -> None:
        self.episodes.append(episode)

    def clear(self) -> None:
        self.episodes = []

    def require_a_result(self) -> None:
        if all("crashed" in episode for episode in self.episodes):
            self.clear()  # the cause may pass
            raise EnvError("Every episode kept crashing the simulator, so there is no score.")


class _StoredEpisodes(PlayedEpisodes):
    """Commits the new episodes every few seconds, as a chunk that is named for its first."""

    def __init__(self, job: Job, step: str, result: str) -> None:
        super().__init__()
        metrics = job.config.evaluation_env.model_dump()["metrics"]
        tag = digest([result, job.run.conditions(), metrics])[:16]
        self._job, self._folder = job, job.run.folder / PLAYED_FOLDER / step / tag
        try:
            while chunk := find(self._folder / f"{len(self.episodes):09d}", Chunk):
                self.episodes += array_trees.unpack(chunk.read(EPISODES))
        except DamagedError as error:
            logger.warning("%s Its episodes are played again.", error)
            self._folder.delete(f"{len(self.episodes):09d}")
        if self.episodes:
            logger.info("Resuming after episode %s.", f"{len(self.episodes):,}")
        self._saved, self._saved_at = len(self.episodes), time.monotonic()

    def add(self, episode: Any) -> None:
        super().add(episode)
        interval = min(_SAVE_SECONDS, self._job.config.train.checkpoint_seconds)
        if time.monotonic() - self._saved_at > interval:
            self.save(self._job.warm(warm_evaluation_envs).accesses())

    def clear(self) -> None:
        super().clear()
        self._folder.parent.delete(self._folder.name)
        self._saved = 0

    def save(self, accesses: file_accesses.Accesses) -> None:
        if not (new := self.episodes[self._saved :]):
            return
        job, place = self._job, self._folder / f"{self._saved:09d}"
        # If a file has changed meanwhile, the run gets other conditions, and so another folder.
        job.record(job.warm(Monitor).compare_files(scoring_key(job.config), accesses))
        files = write_files(place, {EPISODES: array_trees.pack(new)}, job.attempt)
        frames = sum(episode["outcome"]["frames"] for episode in new)
        commit(place, Chunk(files=files, episodes=len(new), frames=frames))
        job.note_progress()
        self._saved, self._saved_at = len(self.episodes), time.monotonic()


@contextlib.contextmanager
def keeping_episodes(job: Job, step: str, result: str) -> Iterator[PlayedEpisodes]:
    """Keeps the episodes until the block, which commits the folder named `result`, has ended."""
    played = _StoredEpisodes(job, step, result)
    try:
        yield played
    except StoreError:
        raise
    except RollyardError:
        with contextlib.suppress(RollyardError):  # the first error is the one to report
            played.save(file_accesses.merged([]))  # the environments may no longer answer
        raise
    (job.run.folder / PLAYED_FOLDER).delete(step)
