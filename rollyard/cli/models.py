"""The commands of the model registry and its gate. Like the others, they import late."""

from typing import TYPE_CHECKING, Annotated

import typer

from rollyard.cli.options import Imports, Json, Ref, StoreUri, Trust
from rollyard.cli.terminal import Terminal

if TYPE_CHECKING:
    from rollyard.tasks.config.gate import GateConfig

THE_GATE_SAID_NO = 3
Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE]... [gate.KEY=VALUE]...",
        help="Such as gate.margin=5, gate.range=[0,500] or gate.limits.crashes.max=0.01.",
    ),
]
Episodes = Annotated[
    int | None, typer.Option(help="The fewest that each policy plays. By default, 100.")
]


def compare(
    candidate: Ref,
    incumbent: Annotated[str, typer.Argument(help="Another such REF, or a module:callable.")],
    settings: Settings = None,
    episodes: Episodes = None,
    store: StoreUri = None,
    trust: Trust = False,
    imports: Imports = None,
    json: Json = False,
) -> None:
    """Play two policies on the same new seeds, and say whether the first is better."""
    with Terminal(json) as terminal:
        gate = _gate(settings, episodes)

        from rollyard.cli import model_views
        from rollyard.infra.stores import open_store
        from rollyard.tasks.registry.gate import comparison

        with terminal.progress_bars():
            stored = comparison.compare(
                (candidate, incumbent), open_store(store), gate, trust, imports or []
            )
        terminal.result(*model_views.compared(stored))


def promote(
    ref: Ref,
    model: Annotated[str, typer.Option(help="The model's name. A new name makes a new model.")],
    settings: Settings = None,
    episodes: Episodes = None,
    store: StoreUri = None,
    trust: Trust = False,
    json: Json = False,
) -> None:
    """Make a snapshot a model's production, if it beats the present one. Exits 3 if not."""
    with Terminal(json) as terminal:
        gate = _gate(settings, episodes)

        from rollyard.cli import model_views
        from rollyard.infra.stores import open_store
        from rollyard.tasks.registry import promotion
        from rollyard.tasks.registry.promotion import find_candidate
        from rollyard.tasks.runs.models import Model

        opened = Model(open_store(store), _bare(model))
        with terminal.progress_bars():
            ruling = promotion.promote(find_candidate(ref, opened.store, trust), opened, gate)
        terminal.result(*model_views.ruled(ruling, opened))
    if ruling.decision.verdict != "promote":
        raise typer.Exit(THE_GATE_SAID_NO)


def rollback(
    model: Annotated[str, typer.Argument(help="The model's name.")],
    to: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Any version, a withdrawn one too."),
    ] = None,
    store: StoreUri = None,
    json: Json = False,
) -> None:
    """Withdraw a model's production, and restore the version before it."""
    with Terminal(json) as terminal:
        from rollyard.cli import model_views
        from rollyard.infra.stores import open_store
        from rollyard.tasks.registry.promotion import roll_back
        from rollyard.tasks.runs.models import Model

        opened = Model.existing(open_store(store), _bare(model))
        terminal.result(*model_views.rolled_back(opened, roll_back(opened, to)))


def models(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME[@VERSION]]", help="By default, all models.")
    ] = None,
    store: StoreUri = None,
    json: Json = False,
) -> None:
    """List a store's models, a model's versions and history, or a version's card."""
    with Terminal(json) as terminal:
        from rollyard.cli import model_views
        from rollyard.infra.stores import open_store
        from rollyard.tasks.runs.models import Model, all_models

        opened = open_store(store)
        if name is None:
            terminal.result(*model_views.listed(list(all_models(opened)), opened.uri))
            return
        name, _, which = _bare(name).partition("@")
        model = Model.existing(opened, name)
        view = model_views.card(model, model.version(which)) if which else model_views.story(model)
        terminal.result(*view)


def _bare(name: str) -> str:
    return name.removeprefix("model:")


def _gate(settings: list[str] | None, episodes: int | None) -> "GateConfig":
    from rollyard.tasks.config.gate import GateSettings
    from rollyard.tasks.config.sources import combine, validate_as

    flags = [] if episodes is None else [f"gate.episodes={episodes}"]
    return validate_as(GateSettings, combine([*(settings or []), *flags])).gate


COMMANDS = (compare, promote, rollback, models)
