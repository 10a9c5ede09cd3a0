"""`${env:NAME}` in an environment's arguments, which is replaced late and kept out of messages."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ...core.errors import InputError
from ...core.secret_detection import SHORTEST, VARIABLE, masked_text, secret_values

if TYPE_CHECKING:
    from ...core.config import Section


class Redactor(NamedTuple):
    """Turns the values of a config's variables back into their names, and masks its passwords."""

    names: dict[str, str]
    """`${env:NAME}` by its value, with the longest value first."""
    passwords: list[str]

    def __call__(self, text: str) -> str:
        for value, name in self.names.items():
            text = text.replace(value, name).replace(repr(value)[1:-1], name)
        return masked_text(text, self.passwords)


def redactor(config: Section) -> Redactor:
    matches = VARIABLE.finditer(config.model_dump_json())
    names = {os.environ.get(match[1], ""): match[0] for match in matches}
    values = sorted((value for value in names if len(value) >= SHORTEST), key=len, reverse=True)
    passwords = secret_values([config.model_dump(mode="json"), *values])
    return Redactor({value: names[value] for value in values}, list(passwords))


def redact(text: str, config: Section) -> str:
    return redactor(config)(text)


def resolve(value: Any) -> Any:
    """A deep copy of `value` in which every variable is replaced."""
    return map_texts(lambda text: VARIABLE.sub(_lookup, text), value)


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """A deep copy of `value` in which `change` has been applied to every text."""
    if isinstance(value, dict):
        return {key: map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _lookup(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise InputError(f"The config uses {match[0]}, but {match[1]} is not set. Export it.")
    return os.environ[match[1]]
