"""The command that sends stored runs to MLflow."""

from typing import Annotated

import typer

from rollyard.cli import printing
from rollyard.cli.options import Json, RunNames, StoreUri
from rollyard.cli.printing import Output, Printer


def track(
    names: RunNames,
    mlflow: Annotated[
        str | None, typer.Option(metavar="URL", help="By default, each run's track.mlflow.")
    ] = None,
    experiment: Annotated[
        str | None, typer.Option(help="By default, each run's track.experiment.")
    ] = None,
    store: StoreUri = None,
    json: Json = False,
) -> None:
    """Send MLflow what it lacks of stored runs.

    It gets their settings, curves, reports and ONNX files.
    """
    with Printer(json) as printer:
        from rollyard.api import tracking

        runs = tracking.track(*names, mlflow=mlflow, experiment=experiment, store=store)
        rows = [[run.run, f"{run.points:,}", ", ".join(run.files), run.url] for run in runs]
        text = printing.table(["run", "new points", "new files", "in MLflow"], rows)
        printer.result(Output({"runs": [run.model_dump() for run in runs]}, text))
