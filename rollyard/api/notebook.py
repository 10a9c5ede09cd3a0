"""Progress, log lines and errors, shown below the cell of a Jupyter notebook.

IPython is never imported. In a kernel it has been loaded already.
"""

import collections
import contextlib
import logging
import re
import sys
import time
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rollyard.api.repeated_warnings import RepeatedWarnings
from rollyard.core.display import Markup, html_table
from rollyard.core.errors import Cancelled, RollyardError, may_pass, shown_text

if TYPE_CHECKING:
    from rollyard.tasks.records.heartbeats import Progress

_UPDATE_SECONDS = 0.5
_LOG_LINES = 5
_ARGUMENTS = {
    "--accept-changes": "accept_changes=True",
    **{f"--{name}": f"{name}=True" for name in ("detach", "fresh", "local", "trust")},
    **{f"--{name}": f"`{name}`" for name in ("metric", "name", "out", "seeds", "store")},
}
_FLAG = re.compile(rf"(?<!\S)({'|'.join(_ARGUMENTS)})\b")


@contextlib.contextmanager
def inline_progress() -> Iterator[None]:
    """In a notebook, show the progress and the log of the work inside, and an error's message.

    Anywhere else, and inside another `inline_progress`, this does nothing.
    """
    logger = logging.getLogger("rollyard")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel") or any(isinstance(h, _Display) for h in logger.handlers):
        yield
        return
    from rollyard.tasks.jobs.progress import listening

    display, level, propagate = _Display(shell), logger.level, logger.propagate
    display.shows_log = not logger.isEnabledFor(logging.INFO)  # or the user's logging does
    logger.addHandler(display)
    if display.shows_log:
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        with listening(display.note):
            yield
    except RollyardError as error:
        lines = _error_lines(error)
        vars(error)["_render_traceback_"] = lines.copy  # which IPython shows in place of the stack
        raise
    finally:
        logger.removeHandler(display)
        logger.setLevel(level)
        logger.propagate = propagate
        display.publish()


def _error_lines(error: RollyardError) -> list[str]:
    message = _FLAG.sub(lambda flag: _ARGUMENTS[flag[0]], str(error))
    lines = [f"{type(error).__name__}: {message}"]
    if may_pass(error) or isinstance(error, Cancelled):
        lines.append("Run the cell again to resume, without fresh=True if it has that.")
    return lines


class _Display(logging.Handler):
    """One output of the cell, updated in place: the newest log lines, and the progress bars."""

    def __init__(self, shell: Any) -> None:
        super().__init__()
        self.addFilter(RepeatedWarnings())
        self.shows_log = True
        self._publisher, self._id = shell.display_pub, uuid.uuid4().hex
        self._lines: collections.deque[str] = collections.deque(maxlen=_LOG_LINES)
        self._rows: dict[str, tuple[Progress, str]] = {}
        self._is_shown = False
        self._due = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if not self.shows_log:
            return
        text = shown_text(record.getMessage())
        if record.levelno >= logging.WARNING:
            print(f"Warning: {text}", file=sys.stderr)
        else:
            self._lines.append(text)
            self.publish()

    def note(self, progress: "Progress") -> None:
        from rollyard.api.progress_text import has_left, member_prefix, progress_text, row_key

        key = row_key(progress)
        is_new = key not in self._rows
        self._rows[key] = progress, member_prefix(progress) + progress_text(progress)
        if has_left(progress):
            del self._rows[key]
        if is_new or time.monotonic() >= self._due:
            self.publish()

    def publish(self) -> None:
        with self.lock or contextlib.nullcontext():
            lines, rows = list(self._lines), list(self._rows.values())
            if not (lines or rows or self._is_shown):
                return
            bars = [[one.activity, _bar(one), text] for one, text in rows]
            data = {
                "text/html": html_table([], [["\n".join(lines)]]) + html_table([], bars),
                "text/plain": "\n".join(lines + [f"{one.activity} {text}" for one, text in rows]),
            }
            self._publisher.publish(data, transient={"display_id": self._id}, update=self._is_shown)
            self._is_shown, self._due = True, time.monotonic() + _UPDATE_SECONDS


def _bar(progress: "Progress") -> Markup:
    return Markup(f'<progress value="{progress.done}" max="{progress.total}"></progress>')
