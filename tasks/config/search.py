"""The `search` section, which `tune` reads. Every other command leaves it out."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeAlias

from pydantic import Field, NonNegativeInt, ValidationError, field_validator, model_validator

from rollyard.core.config import Section
from rollyard.tasks.config.json_values import json_values
from rollyard.tasks.config.sweep import MOST_MEMBERS

MOST_TRIALS = 300
_Bounds: TypeAlias = tuple[int | float, int | float]
_MOST_CHOICES = 1000


class Range(Section):
    """The numbers between two bounds, which are drawn evenly on one of these scales."""

    linear: _Bounds | None = None
    log: _Bounds | None = None
    logit: _Bounds | None = None

    @property
    def scale(self) -> str:
        return next(name for name, bounds in self if bounds)

    @property
    def bounds(self) -> _Bounds:
        found: _Bounds = getattr(self, self.scale)
        return found

    @property
    def is_whole(self) -> bool:
        return all(isinstance(bound, int) for bound in self.bounds)

    def position(self, value: float) -> float:
        """Return the place of a value on the scale."""
        if self.scale == "linear":
            return value
        return math.log(value if self.scale == "log" else value / (1 - value))

    def value_at(self, position: float) -> float:
        """Return the value at a place on the scale, with few enough digits to type."""
        low, high = self.bounds
        if self.scale == "linear":
            value, precision = position, high - low
        elif self.scale == "log":
            value = math.exp(position)
            precision = min(value, high - low)
        else:
            value = 1 / (1 + math.exp(-position))
            precision = min(value, 1 - value, high - low)
        digits = None if self.is_whole else 2 - math.floor(math.log10(precision))
        return min(max(round(value, digits), low), high)

    @model_validator(mode="after")
    def _has_one_scale(self) -> Self:
        if sum(bounds is not None for _, bounds in self) != 1:
            raise ValueError("takes one of linear, log and logit")
        low, high = self.bounds
        least, most = {"log": (0, math.inf), "logit": (0, 1)}.get(self.scale, (-math.inf, math.inf))
        if not least < low < high < most:
            within = {"log": ", both above 0", "logit": ", both between 0 and 1"}
            reason = f"must be [low, high]{within.get(self.scale, '')}; got {[low, high]}."
            raise self.refusal(self.scale, reason)
        return self


Space: TypeAlias = dict[str, Range | list[Any]]
"""For each dotted key, a range or the values to choose from."""


class SearchConfig(Section):
    trials: int = Field(default=27, ge=1, le=MOST_TRIALS)
    """How many settings are tried. Raise it to extend a search."""
    space: Space = {}
    """By dotted key: a list of values, or `{linear: [low, high]}`, `{log: ...}` or `{logit: ...}`.
    By default, the agent's own [space](../guides/tuning.md#the-space)."""
    fixed: tuple[str, ...] = ()
    """Keys to leave out of the agent's own space, besides those that an override sets."""
    retest: int = Field(default=3, ge=1, le=9)
    """How many of the best trials are trained again, beside the untuned config."""
    seeds: int = Field(default=5, ge=1, le=20)
    """How many fresh seeds each of those is trained on. They follow `seed`."""
    skip: tuple[NonNegativeInt, ...] = ()
    """The numbers of trials to give up, which then count as bad."""
    concurrency: int | None = Field(default=None, ge=1, le=MOST_MEMBERS)
    """How many runs train at once. It changes no result. The default is a sweep's."""

    @field_validator("space", mode="before")
    @classmethod
    def _by_dotted_key(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        space: Space = {}
        for key, values in sorted(dict(_dimensions(given)).items()):
            if isinstance(values, Mapping):
                try:
                    space[key] = Range.model_validate(values)
                except ValidationError as error:
                    raise cls.refusal(key, _range_problem(error)) from None
            elif values is not None:
                space[key] = _choices(key, values)
        return space

    @field_validator("fixed", "skip", mode="before")
    @classmethod
    def _one_alone(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | int) else given

    @classmethod
    def _hint_for(cls, unknown: str) -> str:
        return f"{super()._hint_for(unknown)} The keys to tune stand under search.space."


def _dimensions(section: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping) and value and not value.keys() & Range.model_fields.keys():
            yield from ((f"{key}.{inner}", leaf) for inner, leaf in _dimensions(value))
        else:
            yield str(key), value


def _choices(key: str, given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    listed = given if isinstance(given, list | tuple | range) else [given]
    if not 0 < len(listed) <= _MOST_CHOICES:
        raise SearchConfig.refusal(key, f"must have from 1 to {_MOST_CHOICES} values.")
    values = json_values(list(listed))
    return [value for index, value in enumerate(values) if value not in values[:index]]


def _range_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "refused":
        return f"{first['loc'][0]}: {first['msg']}"
    return "must be a list of values, or one scale with two numbers, as in {log: [1e-5, 1e-2]}."
