"""`track.mlflow`: a run's parent keeps MLflow current. No fault in that fails or holds up a run."""

import contextlib
import logging
import math
import shlex
import time
from collections.abc import Iterator
from dataclasses import replace

from rollyard.core.errors import Interrupted, LostError, RollyardError, SupersededError
from rollyard.core.periodic import repeating
from rollyard.infra.stores.store import Outage
from rollyard.tasks.jobs import signals
from rollyard.tasks.runs.run import Run
from rollyard.tasks.tracking.messages import Destination, Request
from rollyard.tasks.tracking.sender import Sender, open_sender

logger = logging.getLogger(__name__)
_POLL_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 60
_PATIENCE_SECONDS = 5
"""How long the end of a run waits for one answer of the server or, after a signal, in all."""


@contextlib.contextmanager
def tracking(run: Run) -> Iterator[None]:
    """Sends what the run commits inside, by any of its jobs, and the rest on the way out."""
    rules = run.config.track
    if not rules.mlflow:
        yield
        return
    with open_sender(is_beside_training=True) as sender:
        follower = _Follower(run, Destination(rules.mlflow, rules.experiment), sender)
        try:
            with repeating(follower.poll, _POLL_SECONDS):
                yield
        except (Outage, SupersededError):  # the store is away, or another parent sends
            raise
        except Exception as error:
            follower.finish(is_hurried=isinstance(error, Interrupted))
            raise
        follower.finish(is_hurried=False)


class _Follower:
    def __init__(self, run: Run, target: Destination, sender: Sender) -> None:
        self._run, self._sender = run, sender
        self._request = Request(target, run.name, run.folder.uri)
        self._stall_seconds = run.config.stall_seconds
        self._page: str | None = None
        self._failures = 0
        self._due = 0.0

    def poll(self) -> None:
        """Takes the last request's reply, and makes the next. It never waits."""
        try:
            if reply := self._sender.poll():
                self._note_page(reply.tracked.url)
        except RollyardError as error:
            if not self._failures:
                logger.warning("%s The run goes on, and the store keeps what is not sent.", error)
            self._failures += 1
            pause = min(_POLL_SECONDS * (self._failures - 1), _LONGEST_PAUSE_SECONDS)
            self._due = time.monotonic() + pause
        if not self._sender.is_busy and time.monotonic() >= self._due:
            self._sender.start(replace(self._request, is_final=False))

    def finish(self, is_hurried: bool) -> None:
        """Sends the rest, for as long as the server keeps answering."""
        sender, store, began = self._sender, self._run.folder.parent, time.monotonic()
        deadline = math.inf
        is_announced = False

        def check() -> None:
            nonlocal deadline, is_announced
            now = time.monotonic()
            if is_hurried or signals.pending():
                deadline = min(deadline, now + _PATIENCE_SECONDS)
            if sender.server_seconds > _PATIENCE_SECONDS:
                raise _GivenUp(f"MLflow at {self._request.target.url} does not answer.")
            if now > deadline or sender.silent_seconds > self._stall_seconds:
                raise _GivenUp("MLflow has not been sent everything in time.")
            if now - began > 2 * _PATIENCE_SECONDS and not is_announced:
                logger.info("Sending the rest to MLflow. Ctrl-C leaves it for `rollyard track`.")
                is_announced = True

        try:
            try:
                sender.wait(check)
            except (_GivenUp, Interrupted, LostError):
                raise
            except RollyardError:
                logger.debug("The last request before the end failed.", exc_info=True)
            self._note_page(sender.send_all(self._request, store, check).url)
        except RollyardError as error:
            command = shlex.join(["rollyard", "track", self._run.name, "--store", store.uri])
            logger.warning("%s To send what is missing: %s", error, command)

    def _note_page(self, page: str) -> None:
        if page != self._page or self._failures:
            logger.info("MLflow has the run at %s", page)
        self._page, self._failures = page, 0


class _GivenUp(RollyardError):
    """The end of the run waits no longer."""
