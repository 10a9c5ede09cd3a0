"""The lease on a run or a group: which processes may work on it, and how their work ends.

The lease is part of the state in the log. A process takes it by appending a state that names its
attempt, and the previous holder learns of that when it next reads or writes the log.
"""

import abc
import logging
import os
import signal
import socket
import time
import uuid
from collections.abc import Callable
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import model_validator

from rollyard.core.errors import (
    Cancelled,
    InputError,
    Interrupted,
    Revoked,
    RollyardError,
    SupersededError,
)
from rollyard.core.secret_detection import masked_text, secret_values
from rollyard.tasks.records.append_log import AppendLog
from rollyard.tasks.records.commits import Part, Record

logger = logging.getLogger(__name__)
STOP_SECONDS = 30
"""How long processes get to save and leave after a cancel."""
_HANDED_OVER = "It has handed the work over."


def new_id() -> str:
    return uuid.uuid4().hex[:12]


class Attempt(Part):
    """One process's attempt at a run, at some of a run's steps, or at a group."""

    id: str
    host: str
    pid: int
    ending: str | None = None
    """Why the process has left, if it could still record that."""

    @classmethod
    def new(cls) -> Self:
        return cls(id=new_id(), host=socket.gethostname(), pid=os.getpid())

    def may_be_alive(self) -> bool:
        return self.ending is None and self.process_may_exist()

    def process_may_exist(self) -> bool:
        """Whether the process exists, or is on another host, where that cannot be checked."""
        if self.host != socket.gethostname():
            return True
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
        return True


NOBODY = Attempt(id="", host="", pid=0)
"""Stands for the parent of work that no process has taken up."""


class LeasedState(Record):
    """The part of the state that a run and a group share. A transition returns a new state."""

    status: Literal["queued", "running", "interrupted", "cancelled", "failed", "completed"]
    attempt: Attempt
    """The parent process, which starts and watches all others."""
    config: dict[str, Any]
    owner: str | None = None
    """The name of the deployment's flow run that is, or is to be, the parent."""
    queued_as: str | None = None
    """That flow run's id, until it starts."""
    revoked: list[str] = []
    """Owners that were cancelled or replaced, and may not come back."""
    error: str | None = None
    bad_input: bool = False
    """Whether the error is for the user to correct."""

    @model_validator(mode="before")
    @classmethod
    def _mask_passwords(cls, stored: Any) -> Any:
        """A stored error may quote a password from the config."""

        def masked(value: Any, key: str) -> Any:
            if isinstance(value, dict) and key != "config":
                return {inner: masked(item, inner) for inner, item in value.items()}
            if isinstance(value, list):
                return [masked(item, key) for item in value]
            is_error = key in ("error", "ending") and isinstance(value, str)
            return masked_text(value, secret_values(stored.get("config"))) if is_error else value

        return masked(stored, "")

    @property
    def is_live(self) -> bool:
        return self.status in ("queued", "running")

    @property
    def attempts(self) -> list[Attempt]:
        """The attempts that hold the lease, and so may commit."""
        return [self.attempt]

    def claim(self, parent: Attempt, owner: str | None, queued: bool = False) -> Self:
        """Give the lease to a new parent. A `queued` claim waits for a pool to take it up."""
        if owner in self.revoked:
            raise Revoked
        replaced = {self.owner} - {owner, None, *self.revoked}
        return self.but(
            status="queued" if queued else "running",
            attempt=parent.but(ending=_HANDED_OVER) if queued else parent,
            owner=owner,
            queued_as=None,
            revoked=[*self.revoked, *replaced],
        )

    def reinstate(self, owner: str) -> Self:
        """Let a cancelled owner claim again, unless another has taken over since."""
        if self.owner != owner:
            return self
        return self.but(revoked=[other for other in self.revoked if other != owner])

    def queue_as(self, flow_run: str | None, attempt: str) -> Self:
        """Note the flow run that is to take over from `attempt`, unless it already has."""
        return self.but(queued_as=flow_run) if self.attempt.id == attempt else self

    def end(self, error: BaseException, message: str | None = None) -> Self:
        """End with an error. The first ending stands, as later errors only follow from it."""
        if not self.is_live:
            return self
        revoked = [self.owner] if isinstance(error, Cancelled) and self.owner else []
        return self.but(
            status=error.status if isinstance(error, RollyardError) else "failed",
            error=message or str(error),
            bad_input=isinstance(error, InputError),
            revoked=self.revoked + revoked,
        )

    def cancel(self) -> Self:
        """End as cancelled. Every process reads that within seconds, saves and exits."""
        may_return = self.status == "interrupted" and self.owner  # Prefect starts it again
        return (self.but(status="queued") if may_return else self).end(Cancelled())

    def leave(self, attempt: str, error: BaseException | None) -> Self:
        """Record that an attempt has left. Its error, if it has one, ends the work."""
        state = self.but(attempt=self.attempt.but(ending=ending_text(error)))
        return state.end(error, ending_text(error)) if error else state

    def raise_if_ended(self) -> None:
        """Raise the error that has ended the work, in whichever process it occurred."""
        match self.status:
            case "cancelled":
                raise Cancelled
            case "interrupted":
                raise Interrupted(signal.SIGTERM)
            case "failed":
                raise (InputError if self.bad_input else RollyardError)(self.error)


def ending_text(error: BaseException | None) -> str:
    return "It has finished." if error is None else str(error) or type(error).__name__


S = TypeVar("S", bound=LeasedState)


class Leased(abc.ABC, Generic[S]):
    """A run or a group. Its state is the newest entry that has been read from its log."""

    name: str

    @property
    @abc.abstractmethod
    def log(self) -> AppendLog[S]: ...

    @property
    @abc.abstractmethod
    def state(self) -> S: ...

    def refresh(self) -> S:
        """Read what other processes have committed, and return the newest state."""
        self.log.refresh()
        return self.state

    def update(self, transition: Callable[[S], S]) -> None:
        """Commit a transition. If another process commits first, it is applied to that state."""

        def next_state() -> S | None:
            changed = transition(state := self.state)
            return None if changed == state else changed

        self.log.update(next_state)

    def update_as(self, attempt: str, transition: Callable[[S], S]) -> None:
        """Commit a transition, if the attempt still holds the lease."""

        def as_holder(state: S) -> S:
            self.require_lease(attempt)
            return transition(state)

        self.update(as_holder)

    def require_lease(self, attempt: str) -> None:
        """Raise SupersededError if another attempt has taken the lease."""
        if all(holder.id != attempt for holder in self.state.attempts):
            parent = self.state.attempt
            raise SupersededError(
                f"Process {parent.pid} on {parent.host} has taken {self.name} over, so this one "
                "stops. Their work is not mixed."
            )

    def require_going_on(self, attempt: str) -> None:
        """Raise if the attempt has lost the lease or the work has ended. Refresh first."""
        self.require_lease(attempt)
        self.state.raise_if_ended()

    def release(self, attempt: str, error: BaseException | None) -> None:
        """Record that the attempt has left, as far as the store can still be reached."""
        try:
            self.update_as(attempt, lambda state: state.leave(attempt, error))
        except SupersededError as superseded:
            if error:  # being replaced explains any other error, such as a missing checkpoint
                raise superseded from None
        except RollyardError:
            logger.debug("The ending could not be recorded.", exc_info=True)

    def cancel(self) -> None:
        self.update(lambda state: state.cancel())

    def await_stop(self, seconds: float = STOP_SECONDS) -> list[Attempt]:
        """After a cancel, wait for the processes to leave. Returns those that have not in time."""
        deadline = time.monotonic() + seconds
        while self.refresh().status == "cancelled":
            present = [attempt for attempt in self.state.attempts if attempt.may_be_alive()]
            if not present or time.monotonic() > deadline:
                return present
            time.sleep(0.25)
        return []
