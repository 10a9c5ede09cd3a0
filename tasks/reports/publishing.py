"""Finds the runs that a report is asked for, and writes the report's page."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rollyard.core.errors import InputError
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.groups.group import Group, find_group
from rollyard.tasks.records.caches import REPORT_CACHE
from rollyard.tasks.records.manifests import REPORT_FILE
from rollyard.tasks.reports.html_page import SIGNATURE, render
from rollyard.tasks.reports.report_data import Report, build_report, group_report, run_report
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


def report_on(
    store: Store, words: Sequence[str], metric: str | None, goal: Literal["max", "min"] | None
) -> Report:
    """The report on what the words name. A search that is named alone also shows its trials."""
    if len(set(words)) == 1 and (group := find_group(store, words[0])):
        return group_report(group, metric, goal)
    return build_report(*select(store, words), metric, goal)


def publish_group(group: Group) -> str:
    return write(group_report(group), group.folder)


def publish_run(run: Run) -> str:
    """Writes the page of a run that has ended, and the caches that later readers use."""
    report = run_report(run)
    uri = write(report, run.folder)
    for cache in filter(None, (result.to_cache() for result in report.results)):
        run.folder.write(REPORT_CACHE, cache.encode())
        cache_summary(run, cache.summary)
    return uri


def write(report: Report, folder: Store) -> str:
    """Writes the page, and returns its URI. A page is never committed, so it may be rewritten."""
    folder.write(REPORT_FILE, render(report))
    return (folder / REPORT_FILE).uri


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
