"""`GroupSummary`: the status and results of a group and of its members."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from statistics import fmean
from typing import Any

from rollyard.core import display
from rollyard.core.errors import DamagedError, InputError, RollyardError
from rollyard.core.secret_detection import masked
from rollyard.core.summary import Summary
from rollyard.tasks.groups.group import Group
from rollyard.tasks.groups.request import label
from rollyard.tasks.records.commits import digest
from rollyard.tasks.records.heartbeats import Progress
from rollyard.tasks.records.manifests import REPORT_FILE
from rollyard.tasks.runs.run_summary import RunSummary, columns, summarize

logger = logging.getLogger(__name__)
_MOST_NAMED = 10


class MemberSummary(RunSummary):
    seed: int
    overrides: dict[str, Any]
    """The values that the sweep sets for this member, by dotted key."""
    trial: int | None = None
    """In a search, the trial that has these overrides."""
    is_trial: bool = False
    """Whether this is that trial's own run, and not one on a fresh seed."""
    counts_as_bad: bool = False
    """Whether it has diverged in a search, where that is a result and no failure."""

    @property
    def is_done(self) -> bool:
        return self.status == "completed" or self.counts_as_bad


class RecipeSummary(Summary):
    overrides: dict[str, Any]
    seeds: int
    """How many members the recipe has."""
    completed: int
    """How many of them have completed."""
    mean_return: float | None
    """The mean of their rollouts' returns."""


class GroupSummary(Summary):
    """What `rollyard.run_group` returns, and what `run` and `show` print with `--json`."""

    group: str
    """The group's name."""
    uri: str
    """The group's folder in the store."""
    status: str
    """One of a run's statuses. It is `completed` only if every member is."""
    updated: datetime
    """The time of the last commit by the group or a member."""
    runs: list[MemberSummary]
    """The members' runs, in any status: by recipe, and then by seed."""
    missing: dict[str, str]
    """The members that have no run to show, each with the reason."""
    recipes: list[RecipeSummary]
    report: str | None
    """The URI of the group's report, once all members have ended."""
    error: str | None
    """What ended the last attempt, if it did not complete."""

    def _repr_html_(self) -> str:
        failed = causes([run for run in self.runs if run.status == "failed"], self.missing)
        facts = [("group", self.group), ("status", self.status), ("report", self.report)]
        facts.append(("error", "\n".join(failed) or self.error))
        means = [
            [
                label(r.overrides) or "all",
                f"{r.completed} of {r.seeds}",
                display.number(r.mean_return),
            ]
            for r in self.recipes
        ]
        runs = [[run.run, label(run.overrides, run.seed), *columns(run)] for run in self.runs]
        return (
            display.html_facts(facts)
            + display.html_table(["recipe", "seeds", "mean return"], means)
            + display.html_table(["run", "member", "status", "steps", "return"], runs)
        )


class GroupFailed(RollyardError):
    """Some members did not complete. The others have, and `summary` holds them all."""

    def __init__(self, summary: GroupSummary) -> None:
        super().__init__(summary)
        self.summary = summary

    def __str__(self) -> str:
        group = self.summary
        lines = causes(group.runs, group.missing)
        total = len(group.runs) + len(group.missing)
        head = f"{len(lines)} of the {total} runs of {group.group} did not complete."
        more = [f"and {len(lines) - _MOST_NAMED} more."] if len(lines) > _MOST_NAMED else []
        return "\n  ".join([head, *lines[:_MOST_NAMED], *more])


def causes(runs: Sequence[MemberSummary], missing: dict[str, str]) -> list[str]:
    """Return a line for each member that has not completed."""
    errors = {run.run: run.error or f"It is {run.status}." for run in runs if not run.is_done}
    return [f"{name}: {_without_traceback(error)}" for name, error in (errors | missing).items()]


def summarize_group(group: Group, known: Sequence[RunSummary] = ()) -> GroupSummary:
    """Summarise a group. The runs in `known` are not read again."""
    group.refresh()
    state, by_uri = group.state, {summary.uri: summary for summary in known}
    runs, missing = [], {}
    recipes: dict[str, tuple[dict[str, Any], list[float | None]]] = {}
    for member, run in group.members():
        overrides = masked(member.overrides)
        scores: list[float | None] = []
        if not member.is_trial:
            _, scores = recipes.setdefault(digest(member.overrides), (overrides, scores))
        if isinstance(run, str):
            missing[member.folder] = run
            scores.append(None)
            continue
        summary = by_uri.get(run.folder.uri) or summarize(run)
        own = member.model_dump(exclude={"folder"}) | {"overrides": overrides}
        is_bad = bool(state.search and run.state.diverged)
        runs.append(MemberSummary(**dict(summary), **own, counts_as_bad=is_bad))
        scores.append(summary.mean_return if summary.status == "completed" else None)

    status = "interrupted" if state.was_killed else state.status
    if status not in ("queued", "running"):  # its runs may have been resumed or removed since
        is_last_stage = not state.search or state.search.is_retesting
        if is_last_stage and not missing and all(run.is_done for run in runs):
            status = "completed"
        elif status == "completed":
            status = "failed" if missing else "interrupted"
    has_report = state.status in ("completed", "failed") and REPORT_FILE in group.folder.names()
    return GroupSummary(
        group=group.name,
        uri=group.folder.uri,
        status=status,
        updated=max([state.time, *(run.updated for run in runs)]),
        runs=runs,
        missing=missing,
        recipes=[_recipe(*recipe) for recipe in recipes.values()],
        report=(group.folder / REPORT_FILE).uri if has_report else None,
        error=None if status == "completed" else state.error,
    )


def summarize_groups(groups: list[Group], known: Sequence[RunSummary]) -> list[GroupSummary]:
    """Summarise groups, newest last. One that cannot be read is left out, with a warning."""
    summaries = []
    for group in groups:
        try:
            summaries.append(summarize_group(group, known))
        except (DamagedError, InputError) as error:
            logger.warning("%s", error)
    return sorted(summaries, key=lambda summary: summary.updated)


def _recipe(overrides: dict[str, Any], scores: list[float | None]) -> RecipeSummary:
    scored = [score for score in scores if score is not None]
    mean = fmean(scored) if scored else None
    return RecipeSummary(
        overrides=overrides, seeds=len(scores), completed=len(scored), mean_return=mean
    )


def _without_traceback(error: str) -> str:
    """Keep an error's first line and its last."""
    first, *others = error.strip().splitlines() or [""]
    return " ".join([first, *others[-1:]])


@dataclass(frozen=True)
class MemberProgress(Progress):
    """A member's progress, for the group's progress bars."""

    member: str = ""
    has_left: bool = False
