"""Where a command's words go: the result to standard output, all else to standard error."""

import contextlib
import logging
import os
import signal
import sys
from types import TracebackType
from typing import Any, Self

import typer
from rich.console import Console
from rich.text import Text

from rollyard.core import strict_json
from rollyard.core.credentials import masked, masked_text
from rollyard.core.errors import Interrupted, RollyardError


class Terminal:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._known: dict[str, Any] = {}
        self._advice = ""
        self._view: Text | None = None
        self._errors = Console(stderr=True, soft_wrap=True)

    def __enter__(self) -> Self:
        # Moving the descriptor also catches what native code and subprocesses print.
        sys.stdout.flush()
        self._output = os.fdopen(os.dup(1), "w", errors="replace")
        os.dup2(2, 1)
        logger = logging.getLogger("rollyard")
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logger.handlers = [_Handler(self._errors)]
        return self

    def __exit__(
        self, _kind: object, error: BaseException | None, _traceback: TracebackType | None
    ) -> None:
        with self._output:
            if isinstance(error, KeyboardInterrupt):
                error = Interrupted(signal.SIGINT)
            if not isinstance(error, RollyardError):
                return
            if self._view and not self._as_json:
                self.result({}, self._view)
            stopped = isinstance(error, Interrupted)
            self._errors.print(
                Text.assemble(("" if stopped else "Error: ", "bold red"), str(error))
            )
            if self._advice:
                self._errors.print(Text(self._advice))
            if self._as_json:
                self.result({**self._known, "status": error.status, "error": str(error)}, Text())
            raise typer.Exit(error.exit_code)

    def result(self, data: dict[str, Any], view: Text) -> None:
        if self._as_json:
            # Configs are nested. A text at the top is meant to be seen, as `up`'s password is.
            shown = {k: v if isinstance(v, str) else masked(v) for k, v in data.items()}
            print(strict_json.dumps(shown), file=self._output)
        else:
            # Never folded, so that paths can be copied.
            Console(file=self._output, soft_wrap=True).print(view)
        self._output.flush()

    def add_to_error(self, known: dict[str, Any], advice: str, view: Text | None = None) -> None:
        """`view` is a result that stands in spite of the error."""
        self._known, self._advice, self._view = known, advice, view

    def progress_bars(self) -> contextlib.AbstractContextManager[None]:
        from rollyard.cli.progress_bars import progress_bars

        return progress_bars(self._errors)


class _Handler(logging.Handler):
    """Prints through the console, so that lines appear above the progress bars."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        self._console.print(Text.assemble((prefix, "yellow"), masked_text(record.getMessage())))
