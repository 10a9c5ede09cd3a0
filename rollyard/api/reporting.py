"""Writing a report, and showing it in a notebook."""

import html
import os
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from rollyard.core.errors import InputError
from rollyard.core.summary import Summary
from rollyard.infra.stores import open_store

if TYPE_CHECKING:
    from rollyard.api.training import Location


class ReportSummary(Summary):
    """What `rollyard.report` returns, and what `report --json` prints. A notebook shows it."""

    report: str | None
    """The page's URI, if it was written."""
    metric: str
    """What the recipes are ranked by."""
    goal: Literal["max", "min"]
    recipes: list[dict[str, Any]]
    """A row for each recipe in each environment, with its `best` and `last` scores."""
    overall: list[dict[str, Any]]
    """Each recipe's `score` across environments."""
    improvements: list[dict[str, Any]]
    """The `probability` that a `recipe` improves `over` another."""
    winner: str | None
    """The recipe that is known to beat all others."""
    partial: list[dict[str, Any]]
    """The metrics that only some episodes reported."""
    unscored: dict[str, str]
    """The runs that have no part in the scores, each with the reason."""
    notes: list[str]
    verdict: str | None = Field(exclude=True, repr=False)
    """Whether there is a winner, in words."""
    html: str = Field(exclude=True, repr=False)
    """The page."""

    def _repr_html_(self) -> str:
        """The frame shares no style and no origin with the notebook, and runs no script."""
        # Without a base, a link to a section would load the notebook's address into the frame.
        page = self.html.replace("<title>", '<base href="about:srcdoc"><title>', 1)
        return (
            '<iframe title="Report" sandbox="allow-downloads" width="100%" height="720" '
            f'style="border: 0" srcdoc="{html.escape(page)}"></iframe>'
        )


def report(
    *names: str,
    out: "Location | None" = "report.html",
    metric: str | None = None,
    goal: Literal["max", "min"] | None = None,
    store: "Location | None" = None,
) -> ReportSummary:
    """Make one HTML page that shows a run, or compares recipes, as `rollyard report` does.

    Args:
        names: Runs, groups, or patterns such as `lr-*`.
        out: A file, a folder or an S3 URI. With None, nothing is written.
        metric: What to rank by. By default, the runs' `evaluate.metric`.
        goal: By default, the runs' own for that metric.
        store: A directory or `s3://bucket/prefix`. By default `ROLLYARD_STORE`, else `./runs`.
    """
    if not names:
        raise InputError("Name the runs or groups to report on. '*' means all runs.")
    if goal not in (None, "max", "min"):
        raise InputError(f"goal: must be max or min; got {goal!r}.")

    from rollyard.tasks.reports import publishing, tables
    from rollyard.tasks.reports.html_page import render
    from rollyard.tasks.reports.sections import scores

    destination = None if out is None else publishing.destination(os.fspath(out))
    built = publishing.report_on(open_store(store), names, metric, goal)
    page, winner, uri = render(built), scores.winner(built), None
    if destination:
        folder, name = destination
        folder.write(name, page)
        uri = (folder / name).uri
    return ReportSummary(
        report=uri,
        metric=built.objective.metric,
        goal=built.objective.goal,
        recipes=tables.recipe_rows(built),
        overall=tables.overall_rows(built),
        improvements=tables.improvement_rows(built),
        winner=winner.label if winner else None,
        partial=tables.partial_rows(built),
        unscored=built.unscored(),
        notes=built.notes,
        verdict=scores.winner_text(built),
        html=page.decode(),
    )
