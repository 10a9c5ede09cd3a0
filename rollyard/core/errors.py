"""Errors that Rollyard reports by message. Anything else that is raised is a bug."""

import difflib
import signal
from collections.abc import Iterable

from .secret_detection import masked_text


def shown_text(text: str) -> str:
    """Mask a message's passwords, and escape what UTF-8 or PostgreSQL cannot hold."""
    return masked_text(text).replace("\0", r"\x00").encode(errors="backslashreplace").decode()


class RollyardError(Exception):
    """A failure whose message names its cause. Passwords in the message are masked."""

    exit_code = 1
    status = "failed"

    def __init__(self, *args: object) -> None:
        super().__init__(*(shown_text(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(RollyardError):
    """The user has to change something: a config key, an argument, a credential."""

    exit_code = 2


class EnvError(RollyardError):
    """The user's environment raised, or returned something that its spaces rule out."""


class HookError(RollyardError):
    """One of the user's hooks raised."""


class NonFiniteError(RollyardError):
    """An observation, a reward or a loss was NaN or infinite."""


class StallError(RollyardError):
    """A step made no progress for `stall_seconds`."""


class LostError(RollyardError):
    """A process that shares the work has died, or did not start."""


class StoreError(RollyardError):
    """The store could not be read or written."""


class DamagedError(StoreError):
    """Something committed is missing, or does not match its checksum."""


class SupersededError(RollyardError):
    """A later attempt has taken the run over."""


class Interrupted(RollyardError):
    """A signal stopped the work."""

    status = "interrupted"

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)
        self.exit_code = 128 + number

    def __str__(self) -> str:
        return f"Stopped by {self.signal.name}."


class Cancelled(Interrupted):
    """`rollyard cancel`, or Prefect's Cancel button, stopped the work."""

    status = "cancelled"

    def __init__(self, number: int = signal.SIGTERM) -> None:
        super().__init__(number)

    def __str__(self) -> str:
        return "The run was cancelled."


class Revoked(Cancelled):
    """A flow run has come to work on a run that is no longer its own."""

    def __str__(self) -> str:
        return "The run was cancelled, or taken over. To resume it, start a new run with its name."


def may_pass(error: BaseException) -> bool:
    """Whether the same work may succeed when it is tried again."""
    passing = Interrupted | KeyboardInterrupt | LostError | StallError | StoreError
    return isinstance(error, passing) and not isinstance(error, DamagedError | Cancelled)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice to a mistyped word, or lists them all."""
    known = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {known[nearest[0]]}?"
    return f"Choose from: {', '.join([*known.values()][:30])}." if known else ""
