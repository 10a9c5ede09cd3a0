"""Progress in words, for a terminal, a log and a notebook."""

from datetime import timedelta

from rollyard.tasks.groups.group_summary import MemberProgress
from rollyard.tasks.records.heartbeats import Progress


def row_key(progress: Progress) -> str:
    """Each activity has a row. A group's member has one, for whatever it is doing."""
    return member_prefix(progress) or progress.activity


def has_left(progress: Progress) -> bool:
    return isinstance(progress, MemberProgress) and progress.has_left


def member_prefix(progress: Progress) -> str:
    return f"[{progress.member}] " if isinstance(progress, MemberProgress) else ""


def progress_text(progress: Progress) -> str:
    words = [f"{progress.done:,}/{progress.total:,}"]
    if progress.mean_return is not None:
        words.append(f"return {progress.mean_return:.5g}")
    if speed := progress.steps_per_second:
        left = timedelta(seconds=round(max(0, progress.total - progress.done) / speed))
        words += [f"{speed:,.0f} steps/s", f"{left} left"]
    return "  ".join(words)
