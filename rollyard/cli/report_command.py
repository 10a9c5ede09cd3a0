"""The command that writes a report."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.text import Text

from rollyard.cli.options import Json, StoreUri
from rollyard.cli.printing import Output, Printer
from rollyard.infra.stores import open_store

if TYPE_CHECKING:
    from rollyard.tasks.reports.report_data import Report


def report(
    names: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="Runs, groups, or quoted patterns such as 'lr-*'."),
    ],
    out: Annotated[str, typer.Option(help="A file, a folder or an S3 URI.")] = "report.html",
    metric: Annotated[
        str | None, typer.Option(help="What to rank by. By default, the runs' evaluate.metric.")
    ] = None,
    goal: Annotated[
        Literal["max", "min"] | None,
        typer.Option(case_sensitive=False, help="By default, the runs' own for that metric."),
    ] = None,
    store: StoreUri = None,
    json: Json = False,
) -> None:
    """Write one HTML page that shows a run, or compares recipes over their seeds."""
    with Printer(json) as printer:
        from rollyard.tasks.reports import publishing
        from rollyard.tasks.reports.report_data import build_report

        folder, name = publishing.destination(out)
        built = build_report(*publishing.select(open_store(store), names), metric, goal)
        printer.result(_output(built, publishing.write(built, folder, name)))


def _output(report: "Report", uri: str) -> Output:
    from rollyard.tasks.reports import tables
    from rollyard.tasks.reports.sections import scores

    rows, unscored = tables.recipe_rows(report), report.unscored()
    winner, partial = scores.winner(report), tables.partial_rows(report)
    data = {
        "report": uri,
        **report.objective._asdict(),
        "recipes": rows,
        "overall": tables.overall_rows(report),
        "improvements": tables.improvement_rows(report),
        "winner": winner and winner.label,
        "partial": partial,
        "unscored": unscored,
        "notes": report.notes,
    }
    metric, lines = report.objective.metric, []
    for row in tables.as_text(rows):
        seeds = f"{row['best seeds']} scored of {row['runs']}"
        lines += [
            Text.assemble((f"{row['recipe']} on {row['environment']}", "bold"), f" ({seeds})"),
            Text(f"  {metric} of the best snapshot {row['best']}, last {row['last']}"),
        ]
    notes = [*filter(None, [scores.winner_text(report)]), *report.notes]
    notes += [
        f"{row['recipe']} on {row['environment']} reported {row['metric']} "
        f"in {row['reported']:,} of {row['episodes']:,} episodes."
        for row in partial
    ]
    notes += [f"{name} is not scored. {why}" for name, why in unscored.items()]
    return Output(data, Text("\n").join([*lines, *map(Text, [*notes, f"The report is at {uri}"])]))
