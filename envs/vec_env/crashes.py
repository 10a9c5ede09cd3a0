"""What follows a simulator's crash: a restart of its subprocess, or advice if it had none."""

import atexit
import contextlib
import faulthandler
import logging
from collections.abc import Iterator

from rollyard.core.child_process import ChildProcess
from rollyard.core.errors import EnvError
from rollyard.envs.config import EnvConfig
from rollyard.envs.portable.env_subprocesses import exit_behind

logger = logging.getLogger(__name__)
REMEDY = "With env.parallel=process, a simulator that crashes or exits is restarted."
RESTARTED = "a simulator crashed, and episodes were dropped"
"""Why a run is not exact after a restart."""
_STDERR = 2
_shells: list[ChildProcess] = []  # at most one, so that the remedy is named once


class CrashError(EnvError):
    """A subprocess has ended and was restarted, so the `lost` environments need a reset.

    If this was in a step, the others have taken it. Their next `step` only returns its result.
    """

    def __init__(self, message: str, lost: list[int] | None = None) -> None:
        super().__init__(message)
        self.lost = lost or []


class Restarts:
    """Counts the restarts of one `VecEnv`'s subprocesses."""

    def __init__(self, limit: int) -> None:
        self.count, self._limit = 0, limit

    def add(self, crash: EnvError) -> None:
        """Raises EnvError if the subprocess may not be restarted."""
        if self.count == self._limit:
            spent = f" It has been restarted {self.count:,} times (env.max_restarts)."
            raise EnvError(f"{crash}{spent if self.count else ''}") from None
        self.count += 1
        logger.warning(
            "%s Its episodes are dropped, and it is restarted (%d of at most %d times).",
            *(crash, self.count, self._limit),
        )


def advise_if_exited(error: BaseException) -> None:
    """Raises the error with the remedy, if an environment in this process called sys.exit."""
    if isinstance(error, EnvError) and exit_behind(error):
        raise EnvError(f"{error}\n{REMEDY}") from None


@contextlib.contextmanager
def explaining_a_crash(config: EnvConfig) -> Iterator[None]:
    """If this process dies inside, a fatal signal shows its stack, and a shell names the remedy.

    A process that has crashed cannot print advice itself. The shell waits for its input to close.
    """
    if config.parallel == "process" or config.python or _shells:
        yield
        return
    if not faulthandler.is_enabled():
        faulthandler.enable(_STDERR)
    advice = f"The process ended abruptly while {config.id} was running in it. {REMEDY}"
    shell = ChildProcess(["/bin/sh", "-c", 'read -r _; printf "%s\\n" "$0" >&2', advice])
    _shells.append(shell)
    atexit.register(shell.kill)
    try:
        yield
    finally:
        _shells.remove(shell)
        shell.kill()
        atexit.unregister(shell.kill)
