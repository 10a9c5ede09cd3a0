"""Replaces the classes and functions in a config from Python by their `module:callable` names."""

import inspect
import sys
from collections.abc import Mapping
from operator import attrgetter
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
    if not (key and callable(value)):
        return value
    if name := name_of(value, may_be_redefined=True):
        return name
    raise InputError(
        f"{key}: give a class or function that is defined at the top of a module or a cell, since "
        f"a run stores its name; got {described(value)}. Pass arguments in kwargs."
    )


def name_of(definition: object, may_be_redefined: bool = False) -> str | None:
    """Returns the `module:callable` that leads to this very object, if its own name does.

    With `may_be_redefined`, a class or plain function of a cell stands for its newest definition.
    """
    module, path = (getattr(definition, part, "") for part in ("__module__", "__qualname__"))
    try:
        found = attrgetter(path)(sys.modules[module])
    except (KeyError, AttributeError):
        return None
    is_plain = inspect.isclass(definition) or inspect.isfunction(definition)
    is_of_a_cell = module == "__main__" and is_plain and not hasattr(definition, "__wrapped__")
    # Not `is`, as each look-up of a class method makes a new object.
    is_found = found == definition or (may_be_redefined and is_of_a_cell)
    return f"{module}:{path}" if is_found else None


def described(definition: object) -> str:
    """Says, for a message, what an object is that `name_of` has no name for."""
    name = getattr(definition, "__qualname__", type(definition).__name__)
    if inspect.ismethod(definition):
        return f"the method {name} of an instance"
    return f"a wrapper around {name}" if hasattr(definition, "__wrapped__") else name
