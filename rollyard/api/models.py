"""The gate and the model registry: comparing, promoting, rolling back, and reading models."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, overload

from rollyard.api.notebook import inline_progress
from rollyard.core.errors import InputError
from rollyard.core.player_names import REF_PREFIX, names_a_model
from rollyard.infra.stores import open_store
from rollyard.tasks.config.callables import by_name
from rollyard.tasks.config.gate import GateConfig, GateSettings
from rollyard.tasks.config.loading import Source, combine, validate_as
from rollyard.tasks.config.players import player_name

if TYPE_CHECKING:
    from rollyard.api.snapshots import Player
    from rollyard.api.training import Location
    from rollyard.tasks.registry.summaries import (
        ComparisonSummary,
        ModelCard,
        ModelHistory,
        ModelList,
        PromotionSummary,
        RollbackSummary,
    )

logger = logging.getLogger(__name__)


@inline_progress()
def compare(
    candidate: "Player",
    incumbent: "Player",
    *settings: Source,
    episodes: int | None = None,
    store: "Location | None" = None,
    trust: bool = False,
    imports: Sequence[str] = (),
) -> "ComparisonSummary":
    """Play two policies on the same new seeds, and say whether the first is better.

    Like `rollyard compare`, it changes no model, and can be repeated with any settings.

    Args:
        candidate: Any player, as for `evaluate`.
        incumbent: Another one. Two that are no snapshots need `gate.env.id`.
        settings: YAML files, mappings and overrides with keys of `gate`, such as `gate.margin=5`
            or `gate.env.kwargs.demand=march.csv`.
        episodes: The fewest that each policy plays, in place of `gate.episodes`.
        store: A directory or `s3://bucket/prefix`. By default `ROLLYARD_STORE`, else `./runs`.
        trust: Run the code that a snapshot from outside the store names.
        imports: For RLlib's checkpoint: modules that register what it names.

    Raises:
        InputError: A player, the settings or the store has to be corrected.
        RollyardError: Any other failure; also the base of `InputError`.
    """
    names, gate = (player_name(candidate), player_name(incumbent)), _gate(settings, episodes)

    from rollyard.tasks.registry.gate import comparison
    from rollyard.tasks.registry.summaries import ComparisonSummary

    return ComparisonSummary.of(comparison.compare(names, open_store(store), gate, trust, imports))


@inline_progress()
def promote(
    ref: "Location",
    *settings: Source,
    model: str,
    episodes: int | None = None,
    store: "Location | None" = None,
    trust: bool = False,
) -> "PromotionSummary":
    """Make a snapshot a model's production if it passes the gate, as `rollyard promote` does.

    A candidate gets one verdict against each production, so try the settings with `compare` first.
    One that does not pass raises nothing: read the result's `verdict`. A new verdict is sent to
    your Prefect server as an event. The other arguments and errors are those of `compare`.

    Args:
        ref: A snapshot's REF. With `model:NAME` itself and `gate.env`, only the model's environment
            moves.
        model: The model's name. A new name makes a new model.
    """
    name, gate = player_name(ref), _gate(settings, episodes)

    from rollyard.tasks.records.model_registry import Model
    from rollyard.tasks.registry import promotion
    from rollyard.tasks.registry.summaries import PromotionSummary

    opened = Model(open_store(store), model.removeprefix(REF_PREFIX))
    candidate = promotion.find_candidate(name, opened.store, trust)
    if gate.env and names_a_model(name) and candidate.is_production_of(opened):
        return PromotionSummary.of_result(promotion.move_env(opened, gate), opened)
    result = promotion.promote(candidate, opened, gate, trust=trust)
    summary = PromotionSummary.of_result(result, opened)
    if not summary.repeated:
        from rollyard.flows import model_events

        source = {"run": candidate.playable.snapshot.manifest.run, "onnx": None}
        model_events.send(model_events.verdict_event(summary.model_dump() | source, opened))
    elif summary.verdict == "promote" and gate.env not in ({}, (summary.gate or {}).get("env")):
        logger.warning(
            "This candidate was promoted with another gate.env, and is not judged again. `compare` "
            "tests it with this one. To judge later candidates with it, promote %s itself with "
            "this gate.env.",
            REF_PREFIX + opened.name,
        )
    return summary


def rollback(
    model: str, *, to: int | str | None = None, store: "Location | None" = None
) -> "RollbackSummary":
    """Withdraw a model's production and restore the version before, as `rollyard rollback` does.

    The rollback is sent to your Prefect server as an event.

    Args:
        model: The model's name.
        to: Restore this version instead, even a withdrawn one.
        store: A directory or `s3://bucket/prefix`. By default `ROLLYARD_STORE`, else `./runs`.

    Raises:
        InputError: There is no such model or version, or none before production.
        RollyardError: Any other failure, as when production has just moved.
    """
    from rollyard.tasks.records.model_registry import Model
    from rollyard.tasks.registry.promotion import roll_back
    from rollyard.tasks.registry.summaries import RollbackSummary

    opened = Model.existing(open_store(store), model.removeprefix(REF_PREFIX))
    before, withdrawn = opened.production, roll_back(opened, None if to is None else str(to))
    summary = RollbackSummary.of(opened, withdrawn=[version.number for version in withdrawn])
    if opened.production != before:
        from rollyard.flows import model_events

        model_events.send(model_events.rollback_event(opened, summary.withdrawn))
    return summary


@overload
def models(*, store: "Location | None" = None) -> "ModelList": ...
@overload
def models(name: str, *, store: "Location | None" = None) -> "ModelHistory": ...
@overload
def models(name: str, version: int | str, *, store: "Location | None" = None) -> "ModelCard": ...
def models(
    name: str | None = None, version: int | str | None = None, *, store: "Location | None" = None
) -> "ModelList | ModelHistory | ModelCard":
    """List a store's models, a model's versions and history, or a version's card.

    Args:
        name: A model's name, or `NAME@VERSION` as for `rollyard models`. By default, all models.
        version: A number or an alias, such as `production`. Its files' checksums are verified.
        store: A directory or `s3://bucket/prefix`. By default `ROLLYARD_STORE`, else `./runs`.

    Raises:
        InputError: There is no such model or version.
        RollyardError: Any other failure, such as a damaged file.
    """
    if version is not None and (name is None or "@" in name):
        raise InputError("Give `version` with a model's name alone.")

    from rollyard.tasks.records.model_registry import Model, all_models
    from rollyard.tasks.registry.summaries import ModelCard, ModelHistory, ModelList, ModelSummary

    opened = open_store(store)
    if name is None:
        return ModelList(store=opened.uri, models=list(map(ModelSummary.of, all_models(opened))))
    name, _, which = name.removeprefix(REF_PREFIX).partition("@")
    model = Model.existing(opened, name)
    if which := which if version is None else str(version):
        return ModelCard.of_version(model, model.version(which))
    return ModelHistory.of_model(model)


def _gate(settings: Sequence[Source], episodes: int | None) -> GateConfig:
    flags = [] if episodes is None else [f"gate.episodes={episodes}"]
    return validate_as(GateSettings, combine([*by_name(settings), *flags])).gate
