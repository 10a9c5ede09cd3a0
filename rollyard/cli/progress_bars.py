"""Progress on standard error: bars on a terminal, and a line now and then in a log."""

import contextlib
import time
from collections.abc import Iterator

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from rollyard.api.progress_text import has_left, member_prefix, progress_text, row_key
from rollyard.tasks.jobs.progress import listening
from rollyard.tasks.records.heartbeats import Progress

_LINE_SECONDS = 10


@contextlib.contextmanager
def progress_bars(console: Console) -> Iterator[None]:
    if not console.is_terminal:
        with listening(_LogLines(console).show):
            yield
        return
    columns = (
        bars.TextColumn("{task.description:8}", markup=False),
        bars.BarColumn(bar_width=16),
        bars.TextColumn("{task.fields[text]}", markup=False),
    )
    rows: dict[str, bars.TaskID] = {}
    with bars.Progress(*columns, console=console, refresh_per_second=4) as display:

        def show(progress: Progress) -> None:
            key = row_key(progress)
            if key not in rows:
                rows[key] = display.add_task(progress.activity, text="")
            display.update(
                rows[key],
                description=progress.activity,
                completed=progress.done,
                total=progress.total,
                text=member_prefix(progress) + progress_text(progress),
            )
            if has_left(progress):
                display.remove_task(rows.pop(key))

        with listening(show):
            yield


class _LogLines:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._due: dict[str, float] = {}

    def show(self, progress: Progress) -> None:
        if has_left(progress):
            return
        member = member_prefix(progress)
        # The first line waits until there is a return and a speed to tell.
        due = self._due.setdefault(member, time.monotonic() + 3)
        # A member's end is logged by its group.
        last = not member and progress.activity == "train" and progress.done >= progress.total
        if last or time.monotonic() >= due:
            self._console.print(Text(f"{member}{progress.activity} {progress_text(progress)}"))
            self._due[member] = time.monotonic() + _LINE_SECONDS
