"""Sends the classes and functions of the running script or notebook to a group's members."""

import json
import re
import sys
from collections.abc import Iterable

import cloudpickle

from rollyard.core.errors import InputError
from rollyard.envs.portable.main_code import MAIN, PREFIX
from rollyard.tasks.config.run_config import RunConfig


def pickled_definitions(configs: Iterable[RunConfig]) -> bytes:
    """Pickle all that the configs name as `__main__:NAME`, with the variables that it uses."""
    text = json.dumps([config.plain() for config in configs], ensure_ascii=False)
    names, known = sorted(set(re.findall(rf'"{PREFIX}(\w+)', text))), vars(sys.modules[MAIN])
    try:
        return bytes(cloudpickle.dumps({name: known[name] for name in names if name in known}))
    except Exception as error:
        raise InputError(
            f"{', '.join(PREFIX + name for name in names)} cannot be sent to a group's members "
            f"({error}). Create such an object inside the environment, not in a variable that it "
            "uses, or move the code to a module of its own."
        ) from None
