"""The gate's settings, and the names of models."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from rollyard.core.config import Section
from rollyard.core.errors import InputError
from rollyard.tasks.config.model import MOST_EPISODES

MODEL_NAME = r"[^\W_][\w.-]{0,49}"
CALLABLE = r"[^\W\d][\w.]*:[^\W\d][\w.]*"
REF_PREFIX = "model:"


def check_model_name(name: str) -> str:
    if not re.fullmatch(MODEL_NAME, name):
        raise InputError(
            f"{name!r} cannot be a model's name. Use up to 50 letters, digits, '.', '_' and '-', "
            "starting with a letter or a digit."
        )
    return name


def names_a_model(ref: str) -> bool:
    return ref.lower().startswith(REF_PREFIX)


def names_a_callable(ref: str) -> bool:
    return bool(re.fullmatch(CALLABLE, ref)) and not names_a_model(ref)


class Limit(Section):
    min: float | None = None
    """The least that the candidate's mean may be."""
    max: float | None = None
    """The most that it may be."""

    @model_validator(mode="after")
    def _can_hold_and_fail(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("needs a min or a max")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("its min is above its max")
        return self


class GateConfig(Section):
    episodes: int = Field(default=100, ge=10, le=MOST_EPISODES)
    """How many episodes each policy plays."""
    margin: float = Field(default=0, ge=0)
    """The 95% interval of the gain in mean return has to lie above this."""
    limits: dict[str, Limit] = {}
    """Bounds on the candidate's mean `return`, `length`, or keys of `env.metrics`, such as
    `{crashes: {max: 0.01}}`."""
    floor: float | None = None
    """The least mean return of a model's first version."""
    incumbent: str | None = None
    """A `module:callable` that a model's first version has to beat, such as today's controller."""

    @field_validator("incumbent")
    @classmethod
    def _is_a_callable(cls, given: str) -> str:
        if not names_a_callable(given):
            raise ValueError(f"must be module:callable, such as controllers:pid; got {given!r}")
        return given


class GateSettings(Section):
    """What the files and overrides of `compare` and `promote` hold."""

    gate: GateConfig = GateConfig()

    @classmethod
    def _hint_for(cls, unknown: str) -> str:
        if unknown in GateConfig.model_fields:
            return f"Did you mean gate.{unknown}?"
        return f"Only the gate can be set here: gate.{', gate.'.join(GateConfig.model_fields)}."
