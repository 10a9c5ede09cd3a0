"""Following a job to its end: its status, its nodes' output, and why it failed."""

import collections
import logging
import time
from typing import Any

from rollyard.core.errors import InputError, LostError, RollyardError
from rollyard.infra.azureml.jobs import DELETED, CommandJob
from rollyard.infra.azureml.node import FAILED, REFUSED

_ENDED = ("Completed", "Failed", "Canceled", DELETED)
_STUCK = ("NotResponding", "Paused")  # the SDK calls them ended, but they may hold their nodes
_PATIENCE_SECONDS = 3600
_LAST_LINES = 20


class Watch:
    def __init__(self, job: CommandJob, logger: "logging.LoggerAdapter[Any]") -> None:
        self._job = job
        self._logger = logger
        self._status = ""
        self._heard = time.monotonic()
        self._troubles: set[str] = set()
        self._is_cancelled = False
        self._tails: dict[int, collections.deque[str]] = {}

    @property
    def has_ended(self) -> bool:
        return self._status in _ENDED or (self._status in _STUCK and self._is_cancelled)

    def look(self, cancel: bool) -> None:
        """While Azure is away, what is known just stays as it was."""
        job = self._job
        try:
            before, self._status = self._status, job.status()
            if self._status != before:
                self._logger.info("The AzureML job %s is %s.", job.name, self._status)
            if (cancel or self._status in _STUCK) and not (self._is_cancelled or self.has_ended):
                job.cancel()
                self._is_cancelled = True
            self._heard = time.monotonic()
        except RollyardError as error:
            if time.monotonic() - self._heard > _PATIENCE_SECONDS:
                raise
            self._complain("status", error)
            return
        self._troubles.discard("status")
        try:
            for rank, line in job.new_lines(self.has_ended) if self._status != DELETED else ():
                print(f"{job.name}[{rank}] {line}", flush=True)
                self._tails.setdefault(rank, collections.deque(maxlen=_LAST_LINES)).append(line)
        except Exception as error:  # the job matters more than its logs
            self._complain("logs", error)

    def last_lines(self) -> str:
        tails = sorted(self._tails.items())
        return "\n".join(f"[{rank}] {line}" for rank, tail in tails for line in tail)

    def cause(self) -> RollyardError:
        """For a flow run that could not say how it ended. One node's failure stops the others."""
        lines = [line for _, tail in sorted(self._tails.items()) for line in tail]
        subject = f"The AzureML job {self._job.name} is {self._status}."
        if refusals := [line for line in lines if line.startswith(REFUSED)]:
            return InputError(refusals[0].removeprefix(REFUSED))
        told = [line.removeprefix(FAILED) for line in lines if line.startswith(FAILED)]
        last = [f"Its last line: {line}" for line in self._tails.get(0, ()) if line.strip()][-1:]
        said = [*dict.fromkeys(told)][:3] or last
        return LostError(" ".join(filter(None, [subject, *said, self._job.error])))

    def _complain(self, what: str, error: Exception) -> None:
        if what not in self._troubles:
            self._logger.warning("Cannot follow the %s of %s. %s", what, self._job.name, error)
        self._troubles.add(what)
