"""An actor as a job on a pool. It outlasts trainers, and finds each new one in the run's log."""

import contextlib
import logging
import time
from collections import defaultdict

from rollyard.core.errors import InputError, LostError, StallError
from rollyard.core.libraries import require_extra
from rollyard.tasks.distributed.actors import redis_connection
from rollyard.tasks.distributed.actors.messages import AFTER_A_BATCH
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records.heartbeats import HEARTBEAT_SECONDS, SilenceTimer, read_heartbeat

logger = logging.getLogger(__name__)
_RETRY_SECONDS = 0.5


def run_actor(job: Job, index: int) -> None:
    """Until training is over."""
    require_extra("redis", "An actor", "redis")
    from rollyard.infra.redis.streams import RedisDataLost
    from rollyard.tasks.distributed.actors.actor import Actor

    job.watchdog.activity = f"Actor {index}"
    actor, watch = Actor(job, job.run.folder, index), _TrainerFinder(job)
    while watch.find_trainer():
        trainer = watch.trainer
        if url := redis_connection.named_url(job.config) or redis_connection.published_url(
            job.run.folder, trainer
        ):
            with contextlib.closing(
                redis_connection.open_streams(url, job.run.name, trainer)
            ) as streams:
                try:
                    actor.serve(streams, watch.on_answer)
                except RedisDataLost:  # Redis answers, and the trainer has other things to do
                    watch.on_answer(False)
                except LostError as error:
                    watch.on_trouble(error)
        time.sleep(_RETRY_SECONDS)


class _TrainerFinder:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._silences: dict[str, SilenceTimer] = defaultdict(SilenceTimer)
        self._looked = self._reached = time.monotonic()
        self._assignments = 0
        self.trainer = ""

    def find_trainer(self) -> bool:
        """False once none is needed any more."""
        job = self._job
        job.tick()
        job.refresh()
        state, self._looked = job.run.state, time.monotonic()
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

    def on_answer(self, has_come: bool) -> bool:
        """Whether to go on with this trainer."""
        self._reached, trainer = time.monotonic(), self.trainer
        self._assignments += has_come
        if has_come and self._assignments == AFTER_A_BATCH:
            self._job.note_progress()
        if has_come or time.monotonic() < self._looked + HEARTBEAT_SECONDS:
            return True
        return self.find_trainer() and self.trainer == trainer

    def on_trouble(self, error: LostError) -> None:
        logger.info("%s", error)
        if (
            time.monotonic() - self._reached
            < self._job.config.outage_seconds + 5 * HEARTBEAT_SECONDS
        ):
            return
        if self._assignments:
            raise error
        raise InputError(f"train.actors.redis: name one that the actors' pool reaches. {error}")
