"""Finds and checks the classes that `train.hooks` names."""

import inspect
from collections.abc import Callable
from typing import Any

from rollyard.core.errors import InputError, suggest
from rollyard.envs.portable.builder import find_callable
from rollyard.tasks.config.run_config import HookConfig

EVENTS = ("after_update", "after_evaluation")


def hook_class(hook: HookConfig) -> Callable[..., Any]:
    """Raises InputError unless the class can serve as a hook. Nothing is built."""
    found, where = find_callable(hook.id, "train.hooks"), f"train.hooks: {hook.id}"
    if not any(hasattr(found, event) for event in EVENTS):
        raise InputError(
            f"{where} must be a class with after_update(run) or after_evaluation(run)."
        )
    for name in dir(found):
        if name.startswith("after_") and name not in EVENTS:
            raise InputError(f"{where}.{name} would never be called. {suggest(name, EVENTS)}")
    if hasattr(found, "get_state") != hasattr(found, "set_state"):
        raise InputError(f"{where} needs both get_state and set_state, or neither.")
    try:
        inspect.signature(found).bind(**hook.kwargs)
    except TypeError as error:
        raise InputError(f"{where} does not take these kwargs: {error}.") from None
    return found
