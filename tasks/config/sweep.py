"""The `sweep` section. It is taken off before the rest of a config is validated."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import Field, field_validator

from rollyard.core.config import Section
from rollyard.core.errors import InputError
from rollyard.tasks.config.merging import leaves
from rollyard.tasks.config.run_config import RunConfig

MOST_MEMBERS = 500
_SEED_OR_RANGE = re.compile(r"([0-9]{1,20})(?:(?:-|\.\.)([0-9]{1,20}))?")


class SweepConfig(Section):
    seeds: tuple[Annotated[int, Field(ge=0, lt=2**64)], ...] = ()
    """Each recipe is run with each of these: `[0, 1, 2]`, `0,1,2` or `0-4`. By default, `seed`."""
    grid: dict[str, list[Any]] = {}
    """Lists of values, by dotted key. Every combination is a recipe."""
    sets: tuple[dict[str, Any], ...] = ()
    """Mappings of overrides. Each is a recipe, or is combined with every point of a `grid`."""
    concurrency: int | None = Field(default=None, ge=1, le=MOST_MEMBERS)
    """How many members run at once. By default one for each core, or 8 if all train on pools."""

    @property
    def makes_a_group(self) -> bool:
        return bool(self.seeds or self.grid or self.sets)

    @field_validator("seeds", mode="before")
    @classmethod
    def _as_typed(cls, given: Any) -> Any:
        parts = itertools.chain.from_iterable(map(_seeds_in, _listed(given)))
        seeds = list(itertools.islice(parts, MOST_MEMBERS + 1))
        if len(seeds) > MOST_MEMBERS:
            raise ValueError(f"a group has at most {MOST_MEMBERS} members")
        if not seeds:
            raise ValueError("names no seed. Write them as 0,1,2 or 0-4")
        [(seed, times)] = collections.Counter(seeds).most_common(1)
        if times > 1:
            raise ValueError(f"{seed} is given twice. Remove one")
        return seeds

    @field_validator("grid", mode="before")
    @classmethod
    def _lists_of_values(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        axes = {key: values for key, values in given.items() if values is not None}
        for key, values in axes.items():
            axes[key] = _listed(values)
            if not axes[key]:
                raise ValueError(f"{key} has no values. Give some, or remove it")
        return axes

    @field_validator("sets", mode="before")
    @classmethod
    def _empty_is_the_config_itself(cls, given: Any) -> Any:
        sets = [given] if isinstance(given, dict) else given
        return [{} if one is None else one for one in sets] if isinstance(sets, list) else sets

    @classmethod
    def _hint_for(cls, unknown: str) -> str:
        return f"{super()._hint_for(unknown)} A key to sweep is named in full, as agent.gamma."


def spelled_out(sweep: Any, source: str) -> Any:
    """Convert the ways to write a sweep to one form, so that several sources can be merged.

    A list is the `sets`. A config's own keys are the `grid`, which has them dotted.
    """
    if isinstance(sweep, list | tuple):
        return {"sets": list(sweep)}
    if not isinstance(sweep, Mapping):
        return sweep
    full: dict[str, Any] = {}
    axes: list[tuple[str, Any]] = []
    for key, value in sweep.items():
        if key == "grid" and isinstance(value, Mapping):
            axes += leaves(value)
        elif str(key).partition(".")[0] in RunConfig.model_fields:
            axes += leaves({key: value})
        else:
            full[key] = value
    for key, values in axes:
        place, name = (full, "seeds") if key == "seed" else (_grid_of(full), key)
        if name in place:
            raise InputError(f"{source}: the sweep has {name} twice. Remove one.")
        place[name] = values
    return full


def _listed(given: Any) -> list[Any]:
    """Make a list of a single value. A list that is too long is cut, to be refused quickly."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    return list(itertools.islice(given, MOST_MEMBERS + 1)) if is_list else [given]


def _grid_of(sweep: dict[str, Any]) -> dict[str, Any]:
    grid = sweep["grid"] = sweep.get("grid") or {}
    return grid if isinstance(grid, dict) else {}  # which validation then refuses


def _seeds_in(item: object) -> Iterator[int]:
    text = str(int(item) if isinstance(item, float) and item.is_integer() else item)
    for word in re.findall(r"[^\s,\[\]]+", re.sub(r"\s*-\s*", "-", text)):
        found = _SEED_OR_RANGE.fullmatch(word)
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise ValueError(f"{word[:60]!r} is not a seed, or a rising range. Write 0,1,2 or 0-4")
        yield from range(int(found[1]), int(found[2] or found[1]) + 1)
