"""`${env:NAME}` in an environment's arguments: replaced late, and kept out of messages."""

import os
import re
from typing import Any

from rollyard.core.errors import InputError
from rollyard.envs.config import EnvConfig

_VARIABLE = re.compile(r"\$\{env:(\w+)\}")
_SHORTEST_SECRET = 4  # hiding every "1" would garble a traceback and protect nothing


def resolve(value: Any) -> Any:
    """A deep copy of `value` in which every variable is replaced."""
    if isinstance(value, dict):
        return {key: resolve(item) for key, item in value.items()}
    if isinstance(value, list):
        return [resolve(item) for item in value]
    return _VARIABLE.sub(_lookup, value) if isinstance(value, str) else value


def redact(text: str, config: EnvConfig) -> str:
    """`text` with the values of the config's variables turned back into their names."""
    for match in _VARIABLE.finditer(config.model_dump_json()):
        value = os.environ.get(match[1], "")
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, match[0]).replace(repr(value)[1:-1], match[0])
    return text


def _lookup(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise InputError(f"The config uses {match[0]}, but {match[1]} is not set. Export it.")
    return os.environ[match[1]]
