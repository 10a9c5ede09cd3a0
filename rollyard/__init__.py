"""Reinforcement-learning pipelines that survive preemption.

The names in `__all__` are the public API. They load on first use, so importing this is cheap.
"""

import importlib
from typing import TYPE_CHECKING

from rollyard.core import libraries
from rollyard.core.errors import InputError, Interrupted, RollyardError

if TYPE_CHECKING:
    from rollyard.api.training import load_policy, run, run_group
    from rollyard.tasks.evaluation.policies import Policy
    from rollyard.tasks.groups.group_summary import GroupFailed, GroupSummary
    from rollyard.tasks.runs.run_summary import RunSummary

__all__ = [
    "GroupFailed",
    "GroupSummary",
    "InputError",
    "Interrupted",
    "Policy",
    "RollyardError",
    "RunSummary",
    "load_policy",
    "run",
    "run_group",
]

_HOMES = {
    "GroupFailed": "rollyard.tasks.groups.group_summary",
    "GroupSummary": "rollyard.tasks.groups.group_summary",
    "Policy": "rollyard.tasks.evaluation.policies",
    "RunSummary": "rollyard.tasks.runs.run_summary",
    "compare": "rollyard.api.models",
    "evaluate": "rollyard.api.snapshots",
    "export": "rollyard.api.snapshots",
    "models": "rollyard.api.models",
    "promote": "rollyard.api.models",
    "rollback": "rollyard.api.models",
    "rollout": "rollyard.api.snapshots",
    "load_policy": "rollyard.api.training",
    "run": "rollyard.api.training",
    "run_group": "rollyard.api.training",
}

libraries.set_defaults()


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'rollyard' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
