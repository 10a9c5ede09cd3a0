"""The command that writes a report."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.text import Text

from rollyard.cli.options import Json, RunNames, StoreUri
from rollyard.cli.printing import Output, Printer

if TYPE_CHECKING:
    from rollyard.api.reporting import ReportSummary


def report(
    names: RunNames,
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
    """Write one HTML page that shows a run, or compares several."""
    with Printer(json) as printer:
        from rollyard.api.reporting import report

        printer.result(_output(report(*names, out=out, metric=metric, goal=goal, store=store)))


def _output(report: "ReportSummary") -> Output:
    from rollyard.tasks.reports import tables

    metric, lines = report.metric, []
    for row in tables.as_text(report.recipes):
        seeds = f"{row['best seeds']} scored of {row['runs']}"
        lines += [
            Text.assemble((f"{row['recipe']} on {row['environment']}", "bold"), f" ({seeds})"),
            Text(f"  {metric} of the best snapshot {row['best']}, last {row['last']}"),
        ]
    notes = [*filter(None, [report.verdict]), *report.notes]
    notes += [
        f"{row['recipe']} on {row['environment']} reported {row['metric']} "
        f"in {row['reported']:,} of {row['episodes']:,} episodes."
        for row in report.partial
    ]
    notes += [f"{name} is not scored. {why}" for name, why in report.unscored.items()]
    notes.append(f"The report is at {report.report}")
    return Output(report.model_dump(), Text("\n").join([*lines, *map(Text, notes)]))
