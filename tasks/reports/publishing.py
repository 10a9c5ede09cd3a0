"""Writing the page. It is made from what is committed, and is not itself: it may be rewritten."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rollyard.core.errors import InputError
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.reports import cache
from rollyard.tasks.reports.page import SIGNATURE, render
from rollyard.tasks.reports.study import Study, study
from rollyard.tasks.runs.names import REPORT_FILE
from rollyard.tasks.runs.run import Run


def publish(folder: Store, title: str, runs: Sequence[Run], missing: Mapping[str, str] = {}) -> str:
    """Returns the page's URI. `missing` gives the reason for each member that is not a run."""
    return write(study(title, runs, missing), folder)


def conclude(run: Run) -> str:
    """Write the page of a run that has ended, and the extract that later reports read."""
    found = study(run.name, [run], {})
    uri = write(found, run.folder)
    for extract in filter(None, (result.extract() for result in found.results)):
        run.folder.write(cache.FILENAME, extract.encode())
    return uri


def write(found: Study, folder: Store, name: str = REPORT_FILE) -> str:
    folder.write(name, render(found))
    return (folder / name).uri


def destination(out: str) -> tuple[Store, str]:
    """A folder and a name, from a path or URI. Only an earlier report may be replaced there."""
    place, _, name = out.rpartition("/")
    if not name.lower().endswith((".html", ".htm")):
        if not out.endswith("/") and not Path(out[:255]).expanduser().is_dir():
            raise InputError(f"--out: {out} must end in .html, or in / if it is a folder.")
        place, name = out, REPORT_FILE
    if place.endswith((":/", "://")):
        raise InputError(f"--out: {out} lacks a bucket or a folder.")
    folder = open_store(place or ("/" if out.startswith("/") else "."))
    if (old := folder.read(name)) and SIGNATURE.encode() not in old[:1000]:
        raise InputError(
            f"{(folder / name).uri} exists, and is not a report. Name another file with --out."
        )
    return folder, name
