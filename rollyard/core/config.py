"""`Section`, the base class of every part of a config."""

import math
import re
from collections.abc import Iterator
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

from rollyard.core.errors import suggest

HOUSEKEEPING = "housekeeping"
"""The `Annotated` mark of a field that does not affect learning. All other fields do."""


class Section(BaseModel):
    """A frozen group of keys, each documented by its docstring."""

    model_config = ConfigDict(
        frozen=True,
        use_attribute_docstrings=True,
        ser_json_inf_nan="constants",
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _read_as_people_type(cls, given: Any) -> Any:
        """Let an empty value mean the default and a choice take any case; refuse what is left."""
        if not isinstance(given, dict):
            return given
        values = {}
        for key, value in given.items():
            if key not in cls.model_fields:
                raise cls.refusal(str(key), f"unknown key. {cls._hint_for(str(key))}")
            if value is None:
                continue
            annotation = cls.model_fields[key].annotation
            if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
                raise cls.refusal(key, f"cannot be {str(value).lower()}: it is not a switch.")
            values[key] = _as_meant(value, annotation)
        return values

    @model_validator(mode="after")
    def _numbers_are_finite(self) -> Self:
        """Refuse inf and NaN. `allow_inf_nan` would also reach an environment's arguments."""
        for key, value in self:
            if isinstance(value, float) and not math.isfinite(value):
                raise self.refusal(key, f"must be a finite number; got {value}.")
        return self

    @classmethod
    def _hint_for(cls, unknown: str) -> str:
        return suggest(unknown, cls.model_fields)

    @classmethod
    def refusal(cls, key: str, reason: str) -> ValidationError:
        """Return an error for a validator to raise, which is reported under the key's path."""
        error = PydanticCustomError("refused", "{reason}", {"reason": reason})
        details = InitErrorDetails(type=error, loc=tuple(key.split(".")), input=None)
        return ValidationError.from_exception_data(cls.__name__, [details])

    def learning_keys(self, *, defaults: bool = True) -> dict[str, Any]:
        """Return the keys that affect learning by dotted path, with or without defaults."""
        return dict(self._learning_keys(defaults))

    def _learning_keys(self, defaults: bool) -> Iterator[tuple[str, Any]]:
        plain = self.model_dump(mode="json")
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if HOUSEKEEPING in field.metadata:
                continue
            if isinstance(value, Section) and field.default is not False:  # or it is switched on
                yield from ((f"{name}.{key}", v) for key, v in value._learning_keys(defaults))
            elif defaults or value != field.default:
                yield name, plain[name]


class NamedSection(Section):
    """A section that may be written as its `id` alone."""

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, given: Any) -> Any:
        return {"id": given} if isinstance(given, str) else given


def _as_meant(value: Any, annotation: Any) -> Any:
    is_choice = any(get_origin(kind) is Literal for kind in (annotation, *get_args(annotation)))
    if isinstance(value, str) and is_choice:
        return value.lower()
    if annotation in (str, str | None):
        return str(value) if isinstance(value, int) else value
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d+", value):
        return float(value)  # a quoted 1e6, which pydantic would not take for a whole number
    return value
