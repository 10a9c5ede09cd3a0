"""How commands print: the result to standard output, as text or JSON, and the rest to stderr."""

import contextlib
import logging
import os
import signal
import sys
import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import typer
from rich.console import Console
from rich.text import Text

from rollyard.api.repeated_warnings import RepeatedWarnings
from rollyard.core import strict_json
from rollyard.core.display import mean as mean
from rollyard.core.display import number as number
from rollyard.core.display import time as time
from rollyard.core.errors import Interrupted, RollyardError, shown_text
from rollyard.core.secret_detection import masked


class Output(NamedTuple):
    """A command's result in its two forms: `data` for `--json`, and `text` for people."""

    data: dict[str, Any]
    text: Text


class Printer:
    """The context of a command. It prints the result, or turns an error into an exit code."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._partial = Output({}, Text())
        self._advice = ""
        self._stderr = Console(stderr=True, soft_wrap=True)
        self._log = _LogHandler(self._stderr)

    def __enter__(self) -> Self:
        # Moving the descriptor also catches what native code and subprocesses print.
        sys.stdout.flush()
        self._stdout = os.fdopen(os.dup(1), "w", errors="replace")
        os.dup2(2, 1)
        logger = logging.getLogger("rollyard")
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logger.handlers = [self._log]
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._stdout:
            if isinstance(error, KeyboardInterrupt):
                error = Interrupted(signal.SIGINT)
            if not isinstance(error, RollyardError):
                return
            if self._partial.text and not self._as_json:
                self.result(self._partial)
            prefix = "" if isinstance(error, Interrupted) else "Error: "
            self._stderr.print(Text.assemble((prefix, "bold red"), str(error)))
            if self._advice:
                self._stderr.print(Text(self._advice))
            if self._as_json:
                ending = {"status": error.status, "error": str(error)}
                self.result(Output(self._partial.data | ending, Text()))
            raise typer.Exit(error.exit_code)

    def result(self, output: Output) -> None:
        if self._as_json:
            # Configs are nested. A text at the top is meant to be seen, as `up`'s password is.
            shown = {k: v if isinstance(v, str) else masked(v) for k, v in output.data.items()}
            print(strict_json.dumps(shown), file=self._stdout)
        else:
            # Never folded, so that paths can be copied.
            Console(file=self._stdout, soft_wrap=True).print(output.text)
        self._stdout.flush()

    def add_to_error(self, partial: Output, advice: str) -> None:
        """Sets the partial result and the advice that are printed with the coming error."""
        self._partial, self._advice = partial, advice

    def warnings(self) -> list[str]:
        """The different warnings that have been printed so far."""
        return list(self._log.warnings)

    def progress_bars(self) -> contextlib.AbstractContextManager[None]:
        from rollyard.cli.progress_bars import progress_bars

        return progress_bars(self._stderr)


class _LogHandler(logging.Handler):
    """Prints through the console, so that lines appear above the progress bars."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self.addFilter(RepeatedWarnings())
        self._console = console
        self.warnings: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        line = Text.assemble((prefix, "yellow"), shown_text(record.getMessage()))
        self._console.print(line)
        if prefix:
            self.warnings[line.plain] = None


def facts(labelled: Iterable[tuple[str, str | None]]) -> Text:
    """A line for each label and its value. A value of None is left out."""
    known = [(label, value) for label, value in labelled if value is not None]
    width = max(len(label) for label, _ in known) + 2
    return Text("\n").join(
        Text.assemble((label.ljust(width), "bold"), value) for label, value in known
    )


def table(header: list[str], rows: list[list[str]]) -> Text:
    """Aligned columns under a header. Without rows, the text is empty."""
    if not rows:
        return Text()
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    head, *lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in [header, *rows])
    return Text.assemble((head, "bold"), *(f"\n{line}" for line in lines))


def paragraphs(*parts: Text | None) -> Text:
    """Joins the parts that are not empty, with blank lines between them."""
    return Text("\n\n").join(filter(None, parts))


def config_file(config: dict[str, Any], notes: Iterable[str] = ()) -> Text:
    """The config as a YAML file that Rollyard accepts. The notes come last, and so stay in view."""
    import yaml

    keys = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    return paragraphs(Text(keys.rstrip()), comments(notes))


def comments(lines: Iterable[str]) -> Text:
    return Text(textwrap.indent("\n".join(lines), "# "))
