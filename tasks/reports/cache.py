"""What a report has read of a completed run, in one file, to spare the next dozens of requests."""

import contextlib
from datetime import datetime

from rollyard.core.errors import DamagedError, InputError
from rollyard.tasks.records.manifests import Evaluation, Rollout
from rollyard.tasks.records.record import FORMAT, Part, Record
from rollyard.tasks.records.scores import Score
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.summary import RunSummary

FILENAME = "report.json"


class Spent(Part):
    seconds: dict[str, float]
    """By step. On pools these overlap."""
    training: dict[str, float]
    """The sum of each `time/NAME` column of the curves."""


class Extract(Record):
    """Only a copy, so it is overwritten, and ignored whenever it is in doubt."""

    as_of: datetime
    """The time of the log entry that was the newest."""
    summary: RunSummary
    evaluations: dict[str, Evaluation]
    baseline: Score | None
    rollout: Rollout
    training: dict[str, list[tuple[float, float]]]
    training_reported: dict[str, int] = {}
    spent: Spent


def current_extract(run: Run) -> Extract | None:
    if run.state.status == "completed" and (data := run.folder.read(FILENAME)):
        with contextlib.suppress(DamagedError, InputError):
            extract = Extract.decode(data, FILENAME)
            if (extract.as_of, extract.format) == (run.state.time, FORMAT):
                return extract
    return None
