"""The arguments and options that several kinds of command share."""

from typing import Annotated

import typer

Config = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="CONFIG|KEY=VALUE",
        help="Presets and YAML files, then overrides. The least is env.id=my_module:MyEnv "
        "agent.kind=ppo steps=1e6.",
    ),
]
RunNames = Annotated[
    list[str],
    typer.Argument(metavar="RUN", help="Runs, groups, or quoted patterns such as 'lr-*'."),
]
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
Fresh = Annotated[
    bool, typer.Option("--fresh", help="Start anew instead of resuming. The old one is kept.")
]
Local = Annotated[
    bool, typer.Option("--local", help="Ignore every pool and its steps' ranks, and run here.")
]
Detach = Annotated[bool, typer.Option("--detach", help="Hand it all over to Prefect, and return.")]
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
