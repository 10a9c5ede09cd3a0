"""Starts the Redis and the actors that a trainer needs, and ends them with its job."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from rollyard.core.errors import RollyardError
from rollyard.infra.redis.local import LocalRedis
from rollyard.tasks.distributed.actors import redis_connection
from rollyard.tasks.distributed.actors.local_actors import LocalActors
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.records.actor_batch_counts import BatchCounts

if TYPE_CHECKING:
    from rollyard.tasks.distributed.actors.experience import ActorExperience

_LOCAL_START_SECONDS = 20


def open_actors(job: Job, step: int, counts: BatchCounts | None) -> "ActorExperience":
    """No actor starts before Redis has answered."""
    config, folder, resources = job.config, job.run.folder, job.resources
    is_pooled = any(spec.actor is not None for spec in job.run.state.jobs)
    job.refresh()
    folder.delete("actors")  # what killed trainers have left
    resources.callback(_if_possible, replace(folder, patience=0).delete, f"actors/{job.attempt}")

    restarts: list[Callable[[], None]] = []
    url = redis_connection.named_url(config)
    seconds = config.jobs.start_seconds  # for a pool's Redis, whose pod starts beside this one
    if not url:
        server = resources.enter_context(contextlib.closing(LocalRedis(is_pooled)))
        url, seconds = f"redis://:{server.password}@127.0.0.1:{server.port}", _LOCAL_START_SECONDS
        restarts.append(server.look)
        if is_pooled:
            redis_connection.publish_address(folder, job.attempt, server)
    elif config.train.actors.redis:  # at a resume, it is known to be the right one
        seconds = config.outage_seconds if job.checkpoint else 0

    def supervise() -> None:
        for restart_if_dead in restarts:
            restart_if_dead()

    def wait() -> None:
        job.tick()
        supervise()

    streams = redis_connection.open_streams(url, job.run.name, job.attempt)
    resources.callback(streams.close)
    redis_connection.require_answer(streams, seconds, wait)
    resources.callback(_if_possible, streams.clear)
    streams.listen()
    if is_pooled:
        job.record(lambda state: state.announce_trainer(job.attempt))
    else:
        actors = resources.enter_context(contextlib.closing(LocalActors(job, url)))
        restarts.append(actors.replace_lost)

    from rollyard.tasks.distributed.actors.experience import ActorExperience, PolicyVersions

    policies = PolicyVersions(folder, job.attempt)
    return ActorExperience(
        config, job.spaces, streams, policies, step, counts or BatchCounts(), supervise
    )


def _if_possible(remove: Callable[..., None], *arguments: str) -> None:
    with contextlib.suppress(RollyardError):
        remove(*arguments)
