"""An actor as a job on a pool. It outlasts trainers, and finds each new one in the run's log."""

import contextlib
import logging
import time
from collections import defaultdict

from rollyard.core.errors import InputError, LostError, StallError
from rollyard.core.libraries import require_extra
from rollyard.tasks.distributed.actors.messages import ASSIGNMENTS_AFTER_A_BATCH
from rollyard.tasks.distributed.actors.redis_connection import (
    named_url,
    open_streams,
    published_url,
)
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records.heartbeats import HEARTBEAT_SECONDS, SilenceTimer, read_heartbeat

logger = logging.getLogger(__name__)
_RETRY_SECONDS = 0.5


def run_actor(job: Job, index: int) -> None:
    """Serves one trainer after another, until training is over."""
    require_extra("redis", "An actor", "redis")
    from rollyard.infra.redis.streams import RedisDataLost
    from rollyard.tasks.distributed.actors.actor import Actor

    job.watchdog.activity = f"Actor {index}"
    actor, finder = Actor(job, job.run.folder, index), _TrainerFinder(job)
    while finder.find_trainer():
        trainer = finder.trainer
        if url := named_url(job.config) or published_url(job.run.folder, trainer):
            with contextlib.closing(open_streams(url, job.run.name, trainer)) as streams:
                try:
                    actor.serve(streams, finder.on_answer)
                except RedisDataLost:  # Redis answers, and the trainer has other things to do
                    finder.on_answer(False)
                except LostError as error:
                    finder.on_outage(error)
        time.sleep(_RETRY_SECONDS)


class _TrainerFinder:
    """Follows the run's log to its current trainer, and gives up on one that stays out of reach."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._silences: dict[str, SilenceTimer] = defaultdict(SilenceTimer)
        self._checked = self._reached = time.monotonic()
        self._assignments = 0
        self.trainer = ""

    def find_trainer(self) -> bool:
        """Reads the current trainer from the run's log. Returns False once training is over."""
        job = self._job
        job.tick()
        job.refresh()
        state, self._checked = job.run.state, time.monotonic()
        self.trainer = state.trainer or ""
        silences = {
            attempt: self._silences[attempt].hear(read_heartbeat(job.run.folder, attempt))
            for attempt in {self.trainer or state.attempt.id, state.attempt.id}
        }
        if min(silences.values()) > job.config.stall_seconds:
            raise StallError(
                f"Its parent and its trainer have both been silent for "
                f"{job.config.stall_seconds:g} s. Run the same command again."
            )
        if silences.get(self.trainer, 0) > 2 * HEARTBEAT_SECONDS:  # its Redis may have gone with it
            self._reached = time.monotonic()
        return state.has_work(["train"])

    def on_answer(self, is_assigned: bool) -> bool:
        """Returns whether to go on with this trainer."""
        self._reached, trainer = time.monotonic(), self.trainer
        self._assignments += is_assigned
        if is_assigned and self._assignments == ASSIGNMENTS_AFTER_A_BATCH:
            self._job.note_progress()
        if is_assigned or time.monotonic() < self._checked + HEARTBEAT_SECONDS:
            return True
        return self.find_trainer() and self.trainer == trainer

    def on_outage(self, error: LostError) -> None:
        logger.info("%s", error)
        limit = self._job.config.outage_seconds + 5 * HEARTBEAT_SECONDS
        if time.monotonic() - self._reached < limit:
            return
        if self._assignments:
            raise error
        raise InputError(f"train.actors.redis: name one that the actors' pool reaches. {error}")
