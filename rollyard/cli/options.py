"""The arguments and options that commands share."""

from typing import Annotated

import typer

Config = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG]... [KEY=VALUE]...", help="Presets and YAML files, then overrides."
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[env.KEY=VALUE]...", help="Changes to the environment."),
]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's name, or a group's.")]
Ref = Annotated[
    str,
    typer.Argument(
        help="RUN (its best), RUN@latest, RUN@STEP, model:NAME@production, a path or a URI."
    ),
]
Name = Annotated[
    str | None, typer.Option(help="The run's or group's name. By default, made from the config.")
]
StoreUri = Annotated[
    str | None,
    typer.Option(
        "--store", help="A directory or s3://bucket/prefix. By default ROLLYARD_STORE, else ./runs."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Episodes = Annotated[
    int | None, typer.Option(min=1, max=100_000, help="By default, the run's rollout.episodes.")
]
Seed = Annotated[int | None, typer.Option(min=0, help="Draws the episodes. By default, the run's.")]
Seeds = Annotated[
    list[str] | None,
    typer.Option("--seeds", metavar="0,1,2", help="Make a group, with a run for each. Also 0-4."),
]
Trust = Annotated[
    bool, typer.Option("--trust", help="Run the code that a snapshot from outside the store names.")
]
Local = Annotated[
    bool, typer.Option("--local", help="Ignore every pool and its steps' ranks, and run here.")
]
Site = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE]... [KEY=VALUE]...",
        help="Pools and the schedule: YAML files, then overrides.",
    ),
]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", help="For RLlib's checkpoint: a module that registers what it names."),
]
