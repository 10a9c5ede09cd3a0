"""The DeepMind Control Suite and its backgrounds, as `dmc_<domain>_<task>[_<background>]`.

The names of domains and of tasks may both hold underscores.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from rollyard.core.errors import InputError, suggest
from rollyard.core.libraries import require_extra
from rollyard.envs.rendering import headless_renderer, require_renderer

PREFIX = "dmc_"
_BACKGROUNDS = {"none": "none", "noise": "noise", "video": "video", "driving": "video"}


def find_task(name: str) -> Callable[..., Any]:
    require_extra("dmc", f"env.id: {name}", "dm_control")
    # The renderer is chosen when MuJoCo is imported. Whether one is needed shows only later.
    if renderer := headless_renderer():
        os.environ.setdefault("MUJOCO_GL", renderer)
    try:
        from dm_control import suite
    except Exception as error:  # OpenGL's loaders raise whatever they happen to
        require_renderer()
        raise InputError(
            f"env.id: MUJOCO_GL={os.environ.get('MUJOCO_GL')} fails: {error}"
        ) from None
    from rollyard.envs.suite.control.task import ControlTask

    tasks = {f"{PREFIX}{domain}_{task}": (domain, task) for domain, task in suite.ALL_TASKS}
    tasks["dmc_cup_catch"] = ("ball_in_cup", "catch")  # as the papers call it
    base, _, suffix = name.rpartition("_")
    if name in tasks or suffix not in _BACKGROUNDS:
        base, suffix = name, "none"
    if base not in tasks:
        raise InputError(f"env.id: unknown control task {base}. {suggest(base, tasks)}")
    return functools.partial(ControlTask, *tasks[base], _BACKGROUNDS[suffix])
