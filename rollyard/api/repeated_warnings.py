"""A log filter for the terminal and the notebook, where a group's members would all warn alike."""

import logging


class RepeatedWarnings(logging.Filter):
    """Drops the repeats of a warning that is logged with `extra={"once": True}`.

    Other warnings tell of events, and two events may read the same.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if not getattr(record, "once", False):
            return True
        is_new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return is_new
