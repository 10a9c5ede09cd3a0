"""Actors as subprocesses of the trainer, which replaces those that are lost.

Run as a module, this is one such actor. It dies with its trainer, so it never reads the run's log.
"""

import contextlib
import json
import logging
import os
import signal
import sys
import time
import traceback
from dataclasses import replace
from typing import Any

from rollyard.core.child_process import (
    StdioChild,
    error_from,
    forward_logs,
    python_command,
    write_message,
)
from rollyard.core.errors import LostError, RollyardError, may_pass
from rollyard.core.periodic import repeating
from rollyard.envs.portable.env_subprocesses import follow_parent
from rollyard.envs.spaces import Spaces
from rollyard.tasks.distributed.actors import redis_connection
from rollyard.tasks.distributed.actors.messages import ASSIGNMENTS_AFTER_A_BATCH
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.runs.run import open_run_handle

logger = logging.getLogger(__name__)
_EXIT_SECONDS = 5
_STDOUT = 1


class LocalActors:
    def __init__(self, job: Job, url: str) -> None:
        self._job, self._url = job, url
        self._actors = [_ActorProcess(job, url, i) for i in range(job.config.train.actors.count)]
        self._checked = time.monotonic()

    def replace_lost(self) -> None:
        # Time between checks, such as a laptop's sleep, does not count as an actor's silence.
        passed, self._checked = min(time.monotonic() - self._checked, 1), time.monotonic()
        for index, actor in enumerate(self._actors):
            if not (error := actor.failure(passed)):
                continue
            actor.child.kill()
            failures = 0 if actor.has_delivered else actor.failures + 1
            if not may_pass(error):
                raise type(error)(f"Actor {index}: {error}")
            if failures > self._job.config.jobs.retries:
                raise LostError(
                    f"Actor {index} was lost {failures} times in a row (jobs.retries). {error}"
                )
            logger.warning("Actor %d was lost, and is replaced. %s", index, error)
            self._actors[index] = _ActorProcess(self._job, self._url, index, failures)

    def close(self) -> None:
        """The actors get a moment to close their environments."""
        deadline = time.monotonic() + _EXIT_SECONDS
        for actor in self._actors:
            actor.child.send_signal(signal.SIGINT)
        for actor in self._actors:
            actor.child.exit_status(max(0, deadline - time.monotonic()))
            actor.child.kill()


class _ActorProcess:
    def __init__(self, job: Job, url: str, index: int, failures: int = 0) -> None:
        self._config, self._index = job.config, index
        self.failures = failures
        """How many processes before this one were lost in a row, without delivering a batch."""
        self.has_delivered = False
        self._silence = 0.0
        self._error: RollyardError | None = None
        handle = {"run": job.run.name, "uri": job.run.folder.uri, "attempt": job.attempt}
        setup = json.dumps({"handle": handle, "index": index, "paths": sys.path})
        self.child = StdioChild(
            [*python_command(__name__, "-u"), setup],
            env=os.environ | {redis_connection.URL_VARIABLE: url},
        )

    def failure(self, seconds_passed: float) -> RollyardError | None:
        """Reads the actor's messages, and returns why it is lost, if it is."""
        child, has_ended = self.child, self.child.exit_status() is not None
        self._silence += seconds_passed
        for message in child.last_messages() if has_ended else child.messages():
            self._handle(message)
        if has_ended:
            printed = "".join(f"\n{line}" for line in child.last_printed)
            return self._error or LostError(f"It ended: {child.ending()}.{printed}")
        if self._silence > self._config.jobs.silence_seconds:
            return LostError(f"It has shown no sign of life for {self._silence:.0f} s.")
        return None

    def _handle(self, message: dict[str, Any]) -> None:
        self._silence = 0
        match message:
            case {"error": kind, "text": text}:
                self._error = error_from(kind, text)
            case {"level": level, "text": text}:
                logger.log(level, "[actor %d] %s", self._index, text)
            case {"delivered": has_delivered}:
                self.has_delivered = has_delivered
            case {"printed": text} if self._config.train.actors.logs:
                logger.info("[actor %d] %s", self._index, text)


def _act(setup: dict[str, Any], resources: contextlib.ExitStack) -> None:
    from rollyard.infra.redis.streams import RedisUnavailable
    from rollyard.tasks.distributed.actors.actor import Actor

    assignments = 0

    def count(is_assigned: bool) -> bool:
        nonlocal assignments
        assignments += is_assigned
        return True

    def send_heartbeat() -> None:
        write_message(_STDOUT, delivered=assignments >= ASSIGNMENTS_AFTER_A_BATCH)

    resources.enter_context(repeating(send_heartbeat, 1, 0))
    run = open_run_handle(setup["handle"])
    config, spaces = run.config, Spaces.from_description(run.manifest.spaces)
    forward_logs(_STDOUT, logging.INFO if config.train.actors.logs else logging.WARNING)
    watchdog = resources.enter_context(Watchdog(config.stall_seconds, "It"))
    folder = replace(run.folder, patience=config.outage_seconds, on_wait=watchdog.beat)
    url = os.environ.pop(redis_connection.URL_VARIABLE)  # before an environment could pass it on
    actor = Actor(StepContext(config, spaces, watchdog, resources), folder, setup["index"])
    streams = redis_connection.open_streams(url, run.name, setup["handle"]["attempt"])
    while True:
        with contextlib.suppress(RedisUnavailable):  # the trainer keeps the deadline for an outage
            actor.serve(streams, count)
        watchdog.beat()
        time.sleep(0.25)


def _main(setup: dict[str, Any]) -> None:
    follow_parent()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have had it ignored
    sys.path[:] = setup["paths"]
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as resources:
        try:
            _act(setup, resources)
        except Exception as error:
            is_ours = isinstance(error, RollyardError)
            text = str(error) if is_ours else "".join(traceback.format_exception(error))
            write_message(_STDOUT, error=type(error).__name__, text=text)


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
