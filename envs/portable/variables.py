"""`${env:NAME}` in an environment's arguments: replaced late, and kept out of messages."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...core.credentials import SHORTEST, VARIABLE, masked_text, secret_values
from ...core.errors import InputError

if TYPE_CHECKING:
    from ...core.config import Section


def resolve(value: Any) -> Any:
    """A deep copy of `value` in which every variable is replaced."""
    if isinstance(value, dict):
        return {key: resolve(item) for key, item in value.items()}
    if isinstance(value, list):
        return [resolve(item) for item in value]
    return VARIABLE.sub(_lookup, value) if isinstance(value, str) else value


def redact(text: str, config: Section) -> str:
    """`text` with the config's variables turned back into their names, and passwords masked."""
    return redactor(config)(text)


def redactor(config: Section) -> Callable[[str], str]:
    """`redact` for many texts: it searches the config only once."""
    matches = VARIABLE.finditer(config.model_dump_json())
    names = {os.environ.get(match[1], ""): match[0] for match in matches}
    values = sorted((value for value in names if len(value) >= SHORTEST), key=len, reverse=True)
    passwords = secret_values([config.model_dump(mode="json"), *values])

    def redacted(text: str) -> str:
        for value in values:
            text = text.replace(value, names[value]).replace(repr(value)[1:-1], names[value])
        return masked_text(text, passwords)

    return redacted


def _lookup(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise InputError(f"The config uses {match[0]}, but {match[1]} is not set. Export it.")
    return os.environ[match[1]]
