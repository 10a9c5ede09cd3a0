"""Writing the page. It is made from what is committed, and is not itself: it may be rewritten."""

from collections.abc import Mapping, Sequence

from rollyard.infra.stores import Store
from rollyard.tasks.reports.page import render
from rollyard.tasks.reports.study import Study, study
from rollyard.tasks.runs.run import Run

FILENAME = "report.html"


def publish(folder: Store, title: str, runs: Sequence[Run], missing: Mapping[str, str] = {}) -> str:
    """Returns the page's URI. `missing` gives the reason for each member that is not a run."""
    return write(study(title, runs, missing), folder)


def write(found: Study, folder: Store, name: str = FILENAME) -> str:
    folder.write(name, render(found))
    return (folder / name).uri
