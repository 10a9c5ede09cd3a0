"""Ranks as their job sees them. They start with their first step, and stay warm for the next."""

import contextlib
import functools
import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollyard.core.errors import LostError, RollyardError
from rollyard.infra.mpi.launcher import launch_command, rank_variables
from rollyard.tasks.dependencies import bundles, provenance
from rollyard.tasks.distributed.mpi import messages
from rollyard.tasks.jobs.job import Job
from rollyard.tasks.jobs.progress import report
from rollyard.tasks.records.commits import Ref
from rollyard.tasks.records.heartbeats import Progress

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_SECONDS_TO_LEAVE = 30


def on_ranks(step: Callable[..., Ref]) -> Callable[..., Ref]:
    """Wraps a step so that it runs on the ranks that its config asks for."""

    @functools.wraps(step)
    def run_on_ranks(job: Job, *inputs: Ref) -> Ref:
        result = job.warm(_RanksKey(job.ranks(step.__name__))).perform(step.__name__, inputs)
        job.run.refresh()
        if step.__name__ == "train":
            job.follow_checkpoints()
        return result

    return run_on_ranks


@dataclass(frozen=True)
class _RanksKey:
    """Steps with as many ranks share them."""

    ranks: int

    def __call__(self, job: Job) -> "Ranks":
        return job.resources.enter_context(contextlib.closing(Ranks(job, self.ranks)))


class Ranks:
    def __init__(self, job: Job, ranks: int) -> None:
        self._job = job
        self._size = ranks
        self._places: dict[int, tuple[int, str]] = {}  # by rank: process and host
        self._is_busy = False
        self._command = launch_command(ranks)
        self._launcher = subprocess.Popen(
            [*self._command, sys.executable, "-P", "-u", "-m", "rollyard.tasks.steps.mpi_rank"],
            stdin=subprocess.PIPE,  # it closes with this process, which tells the ranks to end
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd="/" if bundles.is_in_a_copy() else None,  # other hosts lack a temporary folder
            env=rank_variables(),
            process_group=0,  # Ctrl-C is for this process, which has the ranks save first
        )
        self._listener = messages.Listener(self._launcher.stdout, self._launcher.stderr)
        run = job.run
        self._say(
            handle={"run": run.name, "uri": run.folder.uri, "attempt": job.attempt},
            folder=str(Path.cwd()),
            paths=sys.path,
            release=provenance.release(),
            ranks=ranks,
        )

    def perform(self, step: str, inputs: tuple[Ref, ...]) -> Ref:
        self._is_busy = True
        self._say(step=step, inputs=inputs)
        try:
            result = next(filter(None, map(self._take, self._messages())))
        except RollyardError:
            self._job.tick()  # if the ranks were told to stop, this knows why
            raise
        self._is_busy = False
        return result

    def close(self) -> None:
        launcher = self._launcher
        assert launcher.stdin
        if not self._is_busy:
            self._say(leave=True)
        with contextlib.suppress(OSError):
            launcher.stdin.close()
        for number in (signal.SIGTERM, signal.SIGKILL):
            try:
                launcher.wait(1 if self._is_busy else _SECONDS_TO_LEAVE)
            except subprocess.TimeoutExpired:
                os.killpg(launcher.pid, number)
        launcher.wait()
        if not self._is_busy:  # otherwise it is only the launcher, on ranks that were ended
            for message in self._rest():
                if "printed" in message:
                    self._take(message)

    def _messages(self) -> Iterator[dict[str, Any]]:
        job, is_stopping = self._job, False
        while self._launcher.poll() is None:
            if job.must_stop() and not is_stopping:
                is_stopping = True
                if not self._places:  # they may wait in a queue for hours, and have nothing to save
                    job.tick()
                self._say(stop=job.watchdog.allowance)
            yield from self._listener.messages(_POLL_SECONDS)
        yield from self._rest()
        raise self._loss()

    def _rest(self) -> Iterator[dict[str, Any]]:
        self._listener.drain()
        return self._listener.messages()

    def _take(self, message: dict[str, Any]) -> Ref | None:
        if "printed" in message:
            print(message["printed"], flush=True)
            return None
        self._job.watchdog.beat()  # each rank has a watchdog of its own
        match message:
            case {"result": result}:
                return Ref(uri=result["uri"], sha256=result["sha256"])
            case {"error": kind, "text": text}:
                raise messages.error_from(kind, text)
            case {"level": level, "text": text}:
                logger.log(level, "%s", text)
            case {"progress": progress}:
                report(Progress(**progress))
            case {"rank": rank, "process": process, "host": host}:
                self._places[rank] = (process, host)
        return None

    def _loss(self) -> RollyardError:
        name, words = Path(self._command[0]).name, "\n".join(self._listener.last_words)
        ending = f"{name} ended with status {self._launcher.returncode}, after saying:\n{words}"
        if not self._places:
            return LostError(f"The ranks did not start. {ending}")
        for rank, (process, host) in self._places.items():
            if re.search(rf"\bPID {process}\b|\btask {rank}\b", words):
                return LostError(f"Rank {rank} (process {process} on {host}) was lost. {ending}")
        return LostError(f"One of {self._size} ranks was lost. {ending}")

    def _say(self, **message: Any) -> None:
        assert self._launcher.stdin
        with contextlib.suppress(OSError, ValueError):  # if they have gone, `_loss` says how
            messages.say(self._launcher.stdin.fileno(), **message)
