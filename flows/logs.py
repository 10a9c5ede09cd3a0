"""Sends what Rollyard logs, and what an environment prints, to the flow run's log."""

import contextlib
import io
import logging
import sys
from collections.abc import Iterator

from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run

from rollyard.core.errors import shown_text
from rollyard.envs.portable import env_variables
from rollyard.flows.server import has_own_server
from rollyard.tasks.config.run_config import RunConfig

logger = logging.getLogger(__name__)
_MOST_LOGGED_LINES, _LONGEST_LINE = 1000, 10_000


@contextlib.contextmanager
def logging_to_prefect() -> Iterator[None]:
    """Sends Rollyard's log to the user's server. A temporary one has no UI, and gets nothing."""
    ours, handler = logging.getLogger("rollyard"), APILogHandler(logging.INFO)
    if not has_own_server() or any(isinstance(h, APILogHandler) for h in ours.handlers):
        yield
        return
    flow_run_id = flow_run.get_id()

    def label(record: logging.LogRecord) -> bool:
        record.flow_run_id = flow_run_id  # an environment's threads have no context to tell it
        record.msg, record.args = shown_text(record.getMessage()), None
        return True

    handler.addFilter(label)
    ours.addHandler(handler)
    try:
        yield
    finally:
        ours.removeHandler(handler)
        handler.flush()


@contextlib.contextmanager
def logging_prints(config: RunConfig) -> Iterator[None]:
    with contextlib.redirect_stdout(printed := _Printed(config)):
        try:
            yield
        finally:
            printed.end_line()


class _Printed(io.TextIOWrapper):
    """Standard output, except that its first lines of text are logged instead."""

    def __init__(self, config: RunConfig) -> None:
        super().__init__(io.FileIO(sys.stdout.fileno(), "w", closefd=False), line_buffering=True)
        self._redact = env_variables.redactor(config)
        self._begun = ""
        self._lines = 0

    def write(self, text: str) -> int:
        self._begun += text
        # A progress display may never print a newline.
        if text.endswith("\n") or len(self._begun) > _LONGEST_LINE:
            self.end_line()
        return len(text)

    def end_line(self) -> None:
        """Passes on what has been written. It is redacted whole, as a secret may span lines."""
        text, self._begun = self._redact(self._begun), ""
        for line in text.removesuffix("\n").split("\n") if text else ():
            self._lines += 1
            if self._lines <= _MOST_LOGGED_LINES:
                logger.info("%s", shown_text(line))
                continue
            if self._lines == _MOST_LOGGED_LINES + 1:
                logger.info("What the environment prints from here on stays with its pool.")
            super().write(f"{line}\n")
