"""Progress on standard error: bars on a terminal, and a line now and then in a log."""

import contextlib
import time
from collections.abc import Iterator
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from rollyard.tasks.progress import Progress, listening

_LINE_SECONDS = 10


@contextlib.contextmanager
def progress_bars(console: Console) -> Iterator[None]:
    if not console.is_terminal:
        with listening(_Lines(console).show):
            yield
        return
    columns = (
        bars.TextColumn("{task.description:8}"),
        bars.BarColumn(bar_width=16),
        bars.TextColumn("{task.fields[text]}"),
    )
    rows: dict[str, bars.TaskID] = {}
    with bars.Progress(*columns, console=console, refresh_per_second=4) as display:

        def show(progress: Progress) -> None:
            if progress.activity not in rows:
                rows[progress.activity] = display.add_task(progress.activity, text="")
            display.update(
                rows[progress.activity],
                completed=progress.done,
                total=progress.total,
                text=_words(progress),
            )

        with listening(show):
            yield


class _Lines:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._due = 0.0

    def show(self, progress: Progress) -> None:
        # The first line waits until there is a return and a speed to tell.
        self._due = self._due or time.monotonic() + 3
        last = progress.activity == "train" and progress.done >= progress.total
        if last or time.monotonic() >= self._due:
            self._console.print(f"{progress.activity} {_words(progress)}")
            self._due = time.monotonic() + _LINE_SECONDS


def _words(progress: Progress) -> str:
    words = [f"{progress.done:,}/{progress.total:,}"]
    if progress.mean_return is not None:
        words.append(f"return {progress.mean_return:.5g}")
    if speed := progress.steps_per_second:
        left = timedelta(seconds=round(max(0, progress.total - progress.done) / speed))
        words += [f"{speed:,.0f} steps/s", f"{left} left"]
    return "  ".join(words)
