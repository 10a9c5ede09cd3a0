"""Finds the runs that a report is asked for, and writes the report's page."""

import fnmatch
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollyard.core.errors import InputError
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.groups.group import find_group
from rollyard.tasks.groups.search_summary import SearchSummary, summarize_search
from rollyard.tasks.records.caches import REPORT_CACHE
from rollyard.tasks.records.manifests import REPORT_FILE
from rollyard.tasks.reports.html_page import SIGNATURE, render
from rollyard.tasks.reports.report_data import Report, build_report
from rollyard.tasks.runs.lookup import RunIndex
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import cache_summary

_MOST_NAMES_IN_A_TITLE = 3


def select(store: Store, words: Sequence[str]) -> tuple[str, list[Run], dict[str, str]]:
    """A title, the runs and the missing members that the words name: runs, groups or patterns."""
    words, names = list(dict.fromkeys(words)), RunIndex(store)
    runs: list[Run] = []
    missing: dict[str, str] = {}
    for word in words:
        if set(word) & set("*?["):
            matches = fnmatch.filter(names.starting_with(""), word)
            if not (matching := [*filter(None, map(names.newest, matches))]):
                raise InputError(f"No run's name in {store.uri} matches {word}.")
            runs += matching
        elif run := names.find(word):
            runs.append(run)
        elif group := find_group(store, word):
            runs += group.compared_runs()
            missing |= group.missing()
        else:
            runs.append(names.get(word))  # which says what is wrong with the name
    shown, rest = words[:_MOST_NAMES_IN_A_TITLE], words[_MOST_NAMES_IN_A_TITLE:]
    return ", ".join(shown) + (f" and {len(rest)} more" if rest else ""), runs, missing


def search_named(store: Store, words: Sequence[str]) -> SearchSummary | None:
    """The search that the words name, if they name nothing else."""
    group = find_group(store, words[0]) if len(set(words)) == 1 else None
    return summarize_search(group) if group and group.state.search else None


def publish(
    folder: Store,
    title: str,
    runs: Sequence[Run],
    missing: Mapping[str, str] = {},
    search: SearchSummary | None = None,
) -> str:
    """Reports on the runs, and returns the URI. `missing` says why other members have no run."""
    return write(build_report(title, runs, missing, search=search), folder)


def publish_run(run: Run) -> str:
    """Writes the page of a run that has ended, and the caches that later readers use."""
    report = build_report(run.name, [run], {})
    uri = write(report, run.folder)
    for cache in filter(None, (result.to_cache() for result in report.results)):
        run.folder.write(REPORT_CACHE, cache.encode())
        cache_summary(run, cache.summary)
    return uri


def write(report: Report, folder: Store, name: str = REPORT_FILE) -> str:
    """Writes the page, and returns its URI. A page is never committed, so it may be rewritten."""
    folder.write(name, render(report))
    return (folder / name).uri


def destination(out: str) -> tuple[Store, str]:
    """The folder and the file name that `--out` means. Only an earlier report may be replaced."""
    parent, _, name = out.rpartition("/")
    if not name.lower().endswith((".html", ".htm")):
        if not out.endswith("/") and not Path(out[:255]).expanduser().is_dir():
            raise InputError(f"--out: {out} must end in .html, or in / if it is a folder.")
        parent, name = out, REPORT_FILE
    if parent.endswith((":/", "://")):
        raise InputError(f"--out: {out} lacks a bucket or a folder.")
    folder = open_store(parent or ("/" if out.startswith("/") else "."))
    if (old := folder.read(name)) and SIGNATURE.encode() not in old[:1000]:
        raise InputError(
            f"{(folder / name).uri} exists, and is not a report. Name another file with --out."
        )
    return folder, name
