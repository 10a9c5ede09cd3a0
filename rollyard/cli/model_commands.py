"""The commands of the model registry and its gate: compare, promote, rollback and models."""

from typing import Annotated

import typer

from rollyard.cli.options import Imports, Json, Ref, StoreUri, Trust
from rollyard.cli.printing import Output, Printer
from rollyard.cli.snapshot_commands import Player

_NOT_PROMOTED = 3
Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILE|gate.KEY=VALUE",
        help="Such as gate.margin=5, gate.limits.crashes.max=0.01 or gate.env.kwargs.data=new.csv.",
    ),
]
Episodes = Annotated[
    int | None, typer.Option(help="The fewest that each policy plays. By default, 100.")
]


def compare(
    candidate: Player,
    incumbent: Annotated[str, typer.Argument(help="Another such player.")],
    settings: Settings = None,
    episodes: Episodes = None,
    store: StoreUri = None,
    trust: Trust = False,
    imports: Imports = None,
    json: Json = False,
) -> None:
    """Say whether one policy is better than another.

    Both play the same new seeds. No model changes, so it can be repeated with any settings.
    """
    with Printer(json) as printer:
        from rollyard.api.models import compare

        with printer.progress_bars():
            summary = compare(
                candidate,
                incumbent,
                *settings or [],
                episodes=episodes,
                store=store,
                trust=trust,
                imports=imports or [],
            )

        from rollyard.cli import model_output

        printer.result(Output(summary.model_dump(mode="json"), model_output.comparison(summary)))


def promote(
    ref: Ref,
    model: Annotated[str, typer.Option(help="The model's name. A new name makes a new model.")],
    settings: Settings = None,
    episodes: Episodes = None,
    store: StoreUri = None,
    trust: Trust = False,
    json: Json = False,
) -> None:
    """Make a snapshot a model's production, if it passes the gate.

    Exits 3 if not. A candidate gets one verdict against each production, so give gate.env and the
    other settings the first time. `rollyard compare` tries them without a verdict.
    """
    with Printer(json) as printer:
        from rollyard.api.models import promote

        with printer.progress_bars():
            summary = promote(
                ref, *settings or [], model=model, episodes=episodes, store=store, trust=trust
            )

        from rollyard.cli import model_output

        printer.result(Output(summary.model_dump(mode="json"), model_output.promotion(summary)))
    if summary.verdict != "promote":
        raise typer.Exit(_NOT_PROMOTED)


def rollback(
    model: Annotated[str, typer.Argument(help="The model's name.")],
    to: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Any version, a withdrawn one too.")
    ] = None,
    store: StoreUri = None,
    json: Json = False,
) -> None:
    """Withdraw a model's production, and restore the version before."""
    with Printer(json) as printer:
        from rollyard.api.models import rollback
        from rollyard.cli import model_output

        summary = rollback(model, to=to, store=store)
        printer.result(Output(summary.model_dump(mode="json"), model_output.rollback(summary)))


def models(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME[@VERSION]", help="By default, all models.")
    ] = None,
    store: StoreUri = None,
    json: Json = False,
) -> None:
    """List models, a model's history, or a version's card."""
    with Printer(json) as printer:
        from rollyard.api.models import models
        from rollyard.cli import model_output

        summary = models(store=store) if name is None else models(name, store=store)
        printer.result(Output(summary.model_dump(mode="json"), model_output.models(summary)))
