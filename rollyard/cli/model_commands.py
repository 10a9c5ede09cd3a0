"""The commands of the model registry and its gate: compare, promote, rollback and models."""

from typing import TYPE_CHECKING, Annotated

import typer

from rollyard.cli.options import Imports, Json, Ref, StoreUri, Trust
from rollyard.cli.printing import Printer
from rollyard.infra.stores import open_store

if TYPE_CHECKING:
    from rollyard.tasks.config.gate import GateConfig

_NOT_PROMOTED = 3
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
    with Printer(json) as printer:
        gate = _gate(settings, episodes)

        from rollyard.cli import model_output
        from rollyard.tasks.registry.gate.comparison import compare

        with printer.progress_bars():
            stored = compare((candidate, incumbent), open_store(store), gate, trust, imports or [])
        printer.result(model_output.comparison(stored))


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
    with Printer(json) as printer:
        gate = _gate(settings, episodes)

        from rollyard.cli import model_output
        from rollyard.tasks.records.model_registry import Model
        from rollyard.tasks.registry.promotion import find_candidate, promote

        opened = Model(open_store(store), _without_prefix(model))
        with printer.progress_bars():
            candidate = find_candidate(ref, opened.store, trust)
            result = promote(candidate, opened, gate)
        output = model_output.promotion(result, opened)
        printer.result(output)
        if not result.repeated:
            from rollyard.flows import model_events

            source = {"run": candidate.playable.snapshot.manifest.run, "onnx": None}
            model_events.send(model_events.verdict_event(output.data | source, opened))
    if result.decision.verdict != "promote":
        raise typer.Exit(_NOT_PROMOTED)


def rollback(
    model: Annotated[str, typer.Argument(help="The model's name.")],
    to: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Any version, a withdrawn one too.")
    ] = None,
    store: StoreUri = None,
    json: Json = False,
) -> None:
    """Withdraw a model's production, and restore the version before it."""
    with Printer(json) as printer:
        from rollyard.cli import model_output
        from rollyard.tasks.records.model_registry import Model
        from rollyard.tasks.registry.promotion import roll_back

        opened = Model.existing(open_store(store), _without_prefix(model))
        before, withdrawn = opened.production, roll_back(opened, to)
        printer.result(model_output.rollback(opened, withdrawn))
        if opened.production != before:
            from rollyard.flows import model_events

            numbers = [version.number for version in withdrawn]
            model_events.send(model_events.rollback_event(opened, numbers))


def models(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME[@VERSION]]", help="By default, all models.")
    ] = None,
    store: StoreUri = None,
    json: Json = False,
) -> None:
    """List a store's models, a model's versions and history, or a version's card."""
    with Printer(json) as printer:
        from rollyard.cli import model_output
        from rollyard.tasks.records.model_registry import Model, all_models

        opened = open_store(store)
        if name is None:
            printer.result(model_output.listing(list(all_models(opened)), opened.uri))
            return
        name, _, which = _without_prefix(name).partition("@")
        model = Model.existing(opened, name)
        if which:
            printer.result(model_output.card(model, model.version(which)))
        else:
            printer.result(model_output.history(model))


def _without_prefix(name: str) -> str:
    return name.removeprefix("model:")


def _gate(settings: list[str] | None, episodes: int | None) -> "GateConfig":
    from rollyard.tasks.config.gate import GateSettings
    from rollyard.tasks.config.loading import combine, validate_as

    flags = [] if episodes is None else [f"gate.episodes={episodes}"]
    return validate_as(GateSettings, combine([*(settings or []), *flags])).gate
