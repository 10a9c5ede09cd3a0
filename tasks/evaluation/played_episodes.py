"""Keeps the episodes of an unfinished evaluation or rollout, so that a rerun plays the rest."""

import abc
import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

from rollyard.core.errors import DamagedError, EnvError, RollyardError, StoreError
from rollyard.envs.portable import file_accesses
from rollyard.infra.stores import Store
from rollyard.tasks.dependencies.change_monitor import Monitor
from rollyard.tasks.dependencies.env_dependencies import scoring_key
from rollyard.tasks.evaluation.environments import warm_evaluation_envs
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import Stored, commit, digest, find, write_files
from rollyard.tasks.records.manifests import EPISODES, PLAYED_FOLDER, Chunk

logger = logging.getLogger(__name__)
_SAVE_SECONDS = 5


class PlayedEpisodes:
    """The episodes so far, in order, kept in memory. For an `Evaluator`, its results so far."""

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


class StoredEpisodes(PlayedEpisodes, abc.ABC):
    """Commits the new episodes every few seconds, as a chunk that is named for its first."""

    def __init__(self, folder: Store, attempt: str, interval: float) -> None:
        super().__init__()
        self._folder, self._attempt, self._interval = folder, attempt, interval
        self._saved, self._saved_at = 0, time.monotonic()
        try:
            while chunk := find(self._next_chunk, Chunk):
                if not self._is_usable(chunk):
                    self.clear()
                    break
                self.episodes += array_trees.unpack(chunk.read(EPISODES))
                self._saved = len(self.episodes)
        except DamagedError as error:
            logger.warning("%s Its episodes are played again.", error)
            folder.delete(self._next_chunk.name)
        if self.episodes:
            logger.info("Resuming after episode %s.", f"{len(self.episodes):,}")

    @abc.abstractmethod
    def save(self) -> None:
        """Checks what the `unsaved` episodes have depended on, and calls `commit`."""

    @property
    def unsaved(self) -> list[Any]:
        return self.episodes[self._saved :]

    def add(self, episode: Any) -> None:
        super().add(episode)
        if time.monotonic() - self._saved_at > self._interval:
            self.save()

    def clear(self) -> None:
        super().clear()
        if self._folder.names():
            self._folder.parent.delete(self._folder.name)
        self._saved = 0

    def commit(self, others: Mapping[str, bytes]) -> None:
        new, place = self.unsaved, self._next_chunk
        files = write_files(place, {EPISODES: array_trees.pack(new), **others}, self._attempt)
        frames = sum(episode["outcome"]["frames"] for episode in new if "outcome" in episode)
        commit(place, Chunk(files=files, episodes=len(new), frames=frames))
        self._saved, self._saved_at = len(self.episodes), time.monotonic()

    @property
    def _next_chunk(self) -> Store:
        return self._folder / f"{self._saved:09d}"

    def _is_usable(self, chunk: Stored[Chunk]) -> bool:
        return True


class _JobEpisodes(StoredEpisodes):
    """If the environment changes, the run gets other conditions, and so another folder."""

    def __init__(self, job: Job, step: str, result: str) -> None:
        metrics = job.config.evaluation_env.model_dump()["metrics"]
        tag = digest([result, job.run.conditions(), metrics])[:16]
        interval = min(_SAVE_SECONDS, job.config.train.checkpoint_seconds)
        self._job = job
        super().__init__(job.run.folder / PLAYED_FOLDER / step / tag, job.attempt, interval)

    def save(self, accesses: file_accesses.Accesses | None = None) -> None:
        if self.unsaved:
            _compare_files(self._job, accesses)
            self.commit({})
            self._job.note_progress()


def _compare_files(job: Job, accesses: file_accesses.Accesses | None = None) -> None:
    """Notes the files that the evaluation environments have used, and any that have changed."""
    accesses = accesses or job.warm(warm_evaluation_envs).accesses()
    job.record(job.warm(Monitor).compare_files(scoring_key(job.config), accesses))


@contextlib.contextmanager
def keeping_episodes(job: Job, step: str, result: str) -> Iterator[PlayedEpisodes]:
    """Keeps the episodes until the block, which commits the folder named `result`, has ended."""
    played = _JobEpisodes(job, step, result)
    try:
        yield played
    except StoreError:
        raise
    except RollyardError:
        with contextlib.suppress(RollyardError):  # the first error is the one to report
            played.save(file_accesses.merged([]))  # the environments may no longer answer
        raise
    if job.warm(warm_evaluation_envs).blocks:  # whose subprocess the step's own checks leave out
        _compare_files(job)
    (job.run.folder / PLAYED_FOLDER).delete(step)
