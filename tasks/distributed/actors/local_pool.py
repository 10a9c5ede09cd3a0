"""Actors as processes beside the trainer, which replaces those that are lost."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import time
from typing import Any

from rollyard.core.child_process import describe_exit
from rollyard.core.errors import LostError, RollyardError, may_pass
from rollyard.tasks.distributed.actors.redis_connection import PROVIDED
from rollyard.tasks.distributed.mpi import messages
from rollyard.tasks.jobs.job import Job

logger = logging.getLogger(__name__)
_SECONDS_TO_LEAVE = 5


class LocalActors:
    def __init__(self, job: Job, url: str) -> None:
        self._job, self._url = job, url
        self._actors = [_Process(job, url, i) for i in range(job.config.train.actors.count)]
        self._looked = time.monotonic()

    def look(self) -> None:
        # Time in which nobody looked, such as a laptop's sleep, is not held against them.
        passed, self._looked = min(time.monotonic() - self._looked, 1), time.monotonic()
        rules = self._job.config.jobs
        for index, actor in enumerate(self._actors):
            if not (error := actor.ending(passed)):
                continue
            actor.kill()
            failures = 0 if actor.has_delivered else actor.failures + 1
            if not may_pass(error):
                raise type(error)(f"Actor {index}: {error}")
            if failures > rules.retries:
                raise LostError(
                    f"Actor {index} was lost {failures} times in a row (jobs.retries). {error}"
                )
            logger.warning("Actor %d was lost, and is replaced. %s", index, error)
            self._actors[index] = _Process(self._job, self._url, index, failures)

    def close(self) -> None:
        """They get a moment to close their environments."""
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        for actor in self._actors:
            actor.process.send_signal(signal.SIGINT)
        for actor in self._actors:
            with contextlib.suppress(subprocess.TimeoutExpired):
                actor.process.wait(max(0, deadline - time.monotonic()))
            actor.kill()


class _Process:
    def __init__(self, job: Job, url: str, index: int, failures: int = 0) -> None:
        self._config, self._index = job.config, index
        self.failures = failures
        self.has_delivered = False
        self._silence = 0.0
        self._error: RollyardError | None = None
        handle = {"run": job.run.name, "uri": job.run.folder.uri, "attempt": job.attempt}
        task = {"handle": handle, "index": index, "paths": sys.path}
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-u",
                "-m",
                "rollyard.tasks.distributed.actors.local_actor",
                json.dumps(task),
            ],
            stdin=subprocess.PIPE,  # it closes with this process, which ends the actor
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {PROVIDED: url},
            process_group=0,
        )
        self._listener = messages.Listener(self.process.stdout)

    def ending(self, passed: float) -> RollyardError | None:
        """Why it is lost, if it is."""
        if (status := self.process.poll()) is not None:
            self._listener.drain()
        self._silence += passed
        for message in self._listener.messages():
            self._hear(message)
        if status is not None:
            words = "".join(f"\n{text}" for text in self._listener.last_words)
            return self._error or LostError(f"It ended: {describe_exit(status)}.{words}")
        if self._silence > self._config.jobs.silence_seconds:
            return LostError(f"It has shown no sign of life for {self._silence:.0f} s.")
        return None

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        assert self.process.stdin
        self.process.stdin.close()
        self.process.wait()

    def _hear(self, message: dict[str, Any]) -> None:
        self._silence = 0
        match message:
            case {"error": kind, "text": text}:
                self._error = messages.error_from(kind, text)
            case {"level": level, "text": text}:
                logger.log(level, "[actor %d] %s", self._index, text)
            case {"delivered": has_delivered}:
                self.has_delivered = has_delivered
            case {"printed": text} if self._config.train.actors.logs:
                logger.info("[actor %d] %s", self._index, text)
