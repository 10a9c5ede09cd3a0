"""The arguments and options that several kinds of command share."""

from typing import Annotated

import typer

Ref = Annotated[
    str,
    typer.Argument(
        help="RUN (its best), RUN@latest, RUN@STEP, model:NAME@production, a path or a URI."
    ),
]
StoreUri = Annotated[
    str | None,
    typer.Option(
        "--store", help="A directory or s3://bucket/prefix. By default ROLLYARD_STORE, else ./runs."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
AcceptChanges = Annotated[
    bool, typer.Option("--accept-changes", help="Go on although the environment was edited.")
]
Trust = Annotated[
    bool, typer.Option("--trust", help="Run the code that a snapshot from outside the store names.")
]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", help="For RLlib's checkpoint: a module that registers what it names."),
]
