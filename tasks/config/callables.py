"""Replaces the classes and functions in a config from Python by their `module:callable` names."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from rollyard.core.errors import InputError

_DEEPEST = 8


def by_name(value: Any, key: str = "", depth: int = 0) -> Any:
    """Arguments under `kwargs` stay as they are: the environment would be given the mere name."""
    if depth > _DEEPEST or "kwargs" in key.split("."):
        return value
    if isinstance(value, Mapping):
        return {k: by_name(v, f"{key}.{k}".lstrip("."), depth + 1) for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(by_name(item, key, depth + 1) for item in value)
    return _name_of(value, key) if key and callable(value) else value


def _name_of(definition: Any, key: str) -> str:
    """If a cell has defined the name again since, the newest definition is the one that runs."""
    module, path = (getattr(definition, part, "") for part in ("__module__", "__qualname__"))
    try:
        functools.reduce(getattr, path.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        raise InputError(
            f"{key}: give a class or function that is defined at the top of a module or a cell, "
            f"since a run stores its name; got {path or type(definition).__name__}. Pass "
            "arguments in kwargs."
        ) from None
    return f"{module}:{path}"
