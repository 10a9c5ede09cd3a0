"""The gate's settings, and the names of models."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from rollyard.core.config import Section
from rollyard.core.errors import InputError
from rollyard.envs.config import BUILT_IN_METRICS, EnvConfig
from rollyard.tasks.config.passwords import refuse_passwords
from rollyard.tasks.config.run_config import MOST_EPISODES

MODEL_NAME = r"[^\W_][\w.-]{0,49}"
_USUAL_MAX_EPISODES = 2000


def check_model_name(name: str) -> str:
    if not re.fullmatch(MODEL_NAME, name):
        raise InputError(
            f"{name!r} cannot be a model's name. Use up to 50 letters, digits, '.', '_' and '-', "
            "starting with a letter or a digit."
        )
    return name


def _require_range(given: tuple[float, ...]) -> tuple[float, ...]:
    if not all(map(math.isfinite, given)) or given[0] >= given[1]:
        raise ValueError("must be [low, high]: two finite numbers, the lower one first")
    return given


def _as_pair(given: Any) -> Any:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise ValueError("must be [low, high], such as [0, 500]")
    return given


Range: TypeAlias = Annotated[
    tuple[float, float], BeforeValidator(_as_pair), AfterValidator(_require_range)
]


class Limit(Section):
    min: float | None = None
    """The 95% lower bound of the candidate's mean has to reach this."""
    max: float | None = None
    """The 95% upper bound of the candidate's mean has to stay within this."""
    missing: float | None = None
    """The value of an episode that never reports the metric, in place of `env.metrics`' own."""
    range: Range | None = None
    """`[low, high]`: every value that an episode can have. By default, the range seen so far."""

    @model_validator(mode="after")
    def _can_hold_and_fail(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("needs a min or a max")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("its min is above its max")
        return self


@dataclass(frozen=True)
class Requirement:
    """One side of a limit, or the floor."""

    name: str
    kind: Literal["min", "max", "floor"]
    limit: float
    range: tuple[float, float] | None
    """The range of values that the user has declared."""

    @property
    def sign(self) -> int:
        """1 if higher values are the better ones, and -1 if lower are."""
        return -1 if self.kind == "max" else 1

    @property
    def key(self) -> str:
        return "gate.floor" if self.kind == "floor" else f"gate.limits.{self.name}.{self.kind}"

    @property
    def range_key(self) -> str:
        return "gate.range" if self.name == "return" else f"gate.limits.{self.name}.range"

    def __str__(self) -> str:
        return f"at {'most' if self.kind == 'max' else 'least'} {self.limit:g}"


class GateConfig(Section):
    episodes: int = Field(default=100, ge=10, le=MOST_EPISODES)
    """How many episodes each policy plays before the gate first tries to decide."""
    max_episodes: int | None = Field(default=None, ge=10, le=MOST_EPISODES)
    """The most episodes that each policy plays. By default 2,000, or `episodes` if that is more."""
    range: Range | None = None
    """`[low, high]`: every return that an episode can have. By default, the range seen so far."""
    margin: float = Field(default=0, ge=0)
    """The 95% interval of the gain in mean return has to lie above this."""
    limits: dict[str, Limit] = {}
    """Limits on the candidate's mean `return`, `length`, or keys of `env.metrics`, such as
    `{crashes: {max: 0.01}}`. Each takes `min`, `max`, `missing` and `range`."""
    floor: float | None = None
    """The 95% lower bound of a first version's mean return has to reach this."""
    incumbent: str | None = Field(default=None, min_length=1)
    """The player that a model's first version has to beat, such as today's controller: a
    `module:callable`, an ONNX file or a REF."""
    env: dict[str, JsonValue] = {}
    """Keys of `env` that differ where both policies play, such as held-out or newer data. A
    promotion [makes this the model's environment](../guides/promotion.md#judging-on-new-data)."""

    @field_validator("env")
    @classmethod
    def _has_keys_of_env(cls, given: dict[str, JsonValue]) -> dict[str, JsonValue]:
        refuse_passwords({"gate": {"env": given}})
        EnvConfig.model_validate({"id": "the model's"} | given)
        return given

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        is_usual = self.episodes == GateConfig.model_fields["episodes"].default
        if self.episodes > self.most_episodes and not is_usual:
            raise self.refusal("max_episodes", f"is below episodes ({self.episodes:,}).")
        for name, limit in self.limits.items():
            if name in BUILT_IN_METRICS and limit.missing is not None:
                raise self.refusal(f"limits.{name}.missing", f"every episode has a {name}.")
            if name == "return" and limit.range:
                raise self.refusal("limits.return.range", "declare it as gate.range.")
        return self

    @property
    def most_episodes(self) -> int:
        return self.max_episodes or max(self.episodes, _USUAL_MAX_EPISODES)

    def requirements(self) -> list[Requirement]:
        found = []
        for name, limit in self.limits.items():
            declared = self.range if name == "return" else limit.range
            if limit.min is not None:
                found.append(Requirement(name, "min", limit.min, declared))
            if limit.max is not None:
                found.append(Requirement(name, "max", limit.max, declared))
        if self.floor is not None:
            found.append(Requirement("return", "floor", self.floor, self.range))
        return found

    def for_a_later_version(self) -> Self:
        """Return the gate without the keys that only a model's first version has to meet."""
        return self.model_copy(update={"floor": None, "incumbent": None})


class GateSettings(Section):
    """The keys that the files and overrides of `compare` and `promote` may hold."""

    gate: GateConfig = GateConfig()

    @classmethod
    def _hint_for(cls, unknown: str) -> str:
        if unknown == "env":
            return "Both policies play one environment. To change it, write gate.env.KEY=VALUE."
        if unknown in GateConfig.model_fields:
            return f"Did you mean gate.{unknown}?"
        return f"Only the gate can be set here: gate.{', gate.'.join(GateConfig.model_fields)}."
