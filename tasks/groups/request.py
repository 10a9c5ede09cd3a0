"""What a command asks for: one run's config, or a group's seeds and recipes.

This module imports NumPy only when it has to look in the store, so that commands start quickly.
"""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollyard.core import strict_json
from rollyard.core.config import Section
from rollyard.core.errors import InputError
from rollyard.core.secret_detection import masked
from rollyard.infra.stores import Store
from rollyard.tasks.config.json_values import json_values
from rollyard.tasks.config.loading import Source, combine, is_override, validate, validate_as
from rollyard.tasks.config.merging import expanded, leaves, merged
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.config.sweep import MOST_MEMBERS, SweepConfig


@dataclass(frozen=True)
class SweepPoint:
    """A recipe: the config of the members that differ only in their seed."""

    overrides: dict[str, Any]
    """The sweep's values by dotted key, as validated, so that `1e5` and `100_000` are one
    recipe."""
    config: RunConfig


@dataclass(frozen=True)
class GroupRequest:
    """The seeds and recipes that a command asks for."""

    base: dict[str, Any]
    """The config as given, without its sweep."""
    sweep: SweepConfig
    recipes: list[SweepPoint]


class _SweepSection(Section):
    """Validates `sweep` below its key, so that an error names the full path."""

    sweep: SweepConfig = SweepConfig()


def requested(
    sources: Sequence[Source], name: str | None, store: Store, seeds: object = None
) -> RunConfig | GroupRequest:
    """Return the config of a single run or, with seeds or a sweep, the request for a group."""
    given = with_stored_config(combine(sources), name, store)
    sweep = sweep_of(given, seeds)
    base = {key: value for key, value in given.items() if key not in ("sweep", "search")}
    if not sweep.makes_a_group:
        return requested_config([base], name, store)
    count = max(1, len(sweep.sets)) * math.prod(map(len, sweep.grid.values()))
    require_within_limit(count, len(sweep.seeds) or 1)
    changes = list(_changes(sweep))
    _refuse_swept_overrides(sources, changes, bool(sweep.seeds))
    recipes: dict[str, SweepPoint] = {}
    for recipe in (_recipe(base, change) for change in changes):
        twin = recipes.setdefault(json.dumps(recipe.config.plain(), sort_keys=True), recipe)
        if twin is not recipe:
            first, second = (label(one.overrides) or "{}" for one in (twin, recipe))
            raise InputError(f"sweep: {first} and {second} are the same config. Remove one.")
    return GroupRequest(base, sweep, list(recipes.values()))


def with_stored_config(given: dict[str, Any], name: str | None, store: Store) -> dict[str, Any]:
    """A group's name without `env.id` stands for that group's config."""
    if name is None or _names_env(given):
        return given
    from rollyard.tasks.groups.group import find_group

    group = find_group(store, name)
    return merged(group.state.config, given) if group else given


def requested_config(sources: Sequence[Source], name: str | None, store: Store) -> RunConfig:
    """Return a single run's config. A name without `env.id` starts from that run's config."""
    given = combine(sources)
    if name is not None and not _names_env(given):  # the run's own config is meant, if any
        from rollyard.tasks.runs.lookup import RunIndex, check_run_name

        if existing := RunIndex(store).newest(check_run_name(name, store)):
            # The plan restores its pins, unless the run starts anew.
            given = merged(merged(existing.state.config, {"env": {"pinned": []}}), given)
    return validate(given)


def sweep_of(given: Mapping[str, Any], seeds: object = None) -> SweepConfig:
    section = None if given.get("sweep") is False else given.get("sweep")
    if seeds is not None and isinstance(section, dict | None):
        section = {**(section or {}), "seeds": seeds}
    return validate_as(_SweepSection, {"sweep": section}).sweep


def require_within_limit(recipes: int, seeds: int) -> None:
    if recipes * seeds > MOST_MEMBERS:
        count = recipes if recipes <= MOST_MEMBERS else f"more than {MOST_MEMBERS}"
        raise InputError(
            f"sweep: {count} recipes, each with {seeds} seed{'s' * (seeds > 1)}, are over the "
            f"limit of {MOST_MEMBERS} members. Split them into several groups."
        )


def label(overrides: Mapping[str, Any], seed: int | None = None) -> str:
    """Format overrides as one would type them, with passwords masked."""
    every = {**masked(overrides), **({} if seed is None else {"seed": seed})}
    return " ".join(f"{key}={value_text(value)}" for key, value in every.items())


def value_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return strict_json.dumps(value, nan=".nan", ensure_ascii=False)


def _changes(sweep: SweepConfig) -> Iterator[dict[str, Any]]:
    """Yield each recipe's overrides, as nested sections."""
    points = itertools.product(*sweep.grid.values())
    for one, values in itertools.product(sweep.sets or [{}], points):
        point = dict(zip(sweep.grid, values, strict=True))
        if key := min(one.keys() & point.keys(), default=None):
            raise InputError(f"sweep: {key} is given twice, in sets and in grid. Remove one.")
        change = expanded({**one, **point}, "sweep")
        if "seed" in change:
            raise InputError("sweep.sets: every set runs with every seed. Use sweep.seeds.")
        yield change


def _recipe(base: dict[str, Any], change: dict[str, Any]) -> SweepPoint:
    try:
        config = validate(merged(base, change))
    except InputError as error:
        if not change:
            raise
        where = label(json_values(dict(leaves(change))))
        raise InputError(f"In the sweep, with {where}: {error}") from None
    return SweepPoint(dict(leaves(_picked(config.plain(), change))), config)


def _picked(config: Any, change: Any) -> Any:
    """Return the keys of a validated config that `change` sets."""
    if isinstance(change, dict) and isinstance(config, dict):
        return {key: _picked(config.get(key), value) for key, value in change.items()}
    return config


def _refuse_swept_overrides(
    sources: Sequence[Source], changes: list[dict[str, Any]], has_seeds: bool
) -> None:
    """Refuse an override of a key that the sweep sets, which would silently undo it."""
    swept = set.intersection(*({key for key, _ in leaves(change)} for change in changes))
    for key, _ in leaves(combine(filter(is_override, sources))):
        if key == "seed" and has_seeds:
            raise InputError("seed would have no effect beside the group's seeds. Use --seeds.")
        if key in swept:
            raise InputError(
                f"{key} would have no effect, as the sweep sets it for every member. Change the "
                "sweep, or add sweep=off for a single run."
            )


def _names_env(given: Mapping[str, Any]) -> bool:
    return isinstance(given.get("env"), dict) and "id" in given["env"]
