"""Copies of what has been read from a completed run, which spare later readers many requests.

A cache is overwritten, safe to delete, and ignored whenever it is in doubt.
"""

import contextlib
from typing import TypeVar

from rollyard.core.errors import DamagedError, InputError
from rollyard.infra.stores import Store
from rollyard.tasks.records.commits import FORMAT, Record
from rollyard.tasks.records.manifests import Evaluation

REPORT_CACHE = "report.json"
SUMMARY_CACHE = "summary.json"
R = TypeVar("R", bound=Record)


class CachedEvaluations(Record):
    """The part of `REPORT_CACHE` that is of use outside reports."""

    evaluations: dict[str, Evaluation]
    settled_step: int
    """The oldest kept checkpoint's step. No resume can redo anything from before it."""

    @property
    def settled_evaluations(self) -> dict[str, Evaluation]:
        return {name: e for name, e in self.evaluations.items() if e.step < self.settled_step}


def read_cache(run: Store, name: str, kind: type[R]) -> R | None:
    data = run.read(name)
    with contextlib.suppress(DamagedError, InputError):
        if data and (cache := kind.decode(data, name)).format == FORMAT:
            return cache
    return None
