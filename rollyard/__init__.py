"""Tune, train and ship reinforcement-learning policies, in runs that survive preemption.

The names in `__all__` are the public API. They load on first use, so importing this is cheap.
"""

import importlib
from typing import TYPE_CHECKING

from rollyard.core import libraries
from rollyard.core.errors import InputError, Interrupted, RollyardError

if TYPE_CHECKING:
    from rollyard.api.checking import GroupCheck, RunCheck, check, presets
    from rollyard.api.deploying import deploy
    from rollyard.api.models import compare, models, promote, rollback
    from rollyard.api.reporting import ReportSummary, report
    from rollyard.api.run_view import RunView, open_run
    from rollyard.api.runs import Verification, cancel, gc, list_groups, list_runs, show, verify
    from rollyard.api.search import tune
    from rollyard.api.snapshots import evaluate, export, rollout
    from rollyard.api.tracking import track
    from rollyard.api.training import load_policy, run, run_group
    from rollyard.tasks.evaluation.policies import Policy
    from rollyard.tasks.evaluation.summaries import EvaluationSummary, RolloutSummary
    from rollyard.tasks.exports.summaries import ExportSummary
    from rollyard.tasks.groups.group_summary import GroupFailed, GroupSummary
    from rollyard.tasks.groups.search_summary import SearchSummary
    from rollyard.tasks.registry.summaries import (
        ComparisonSummary,
        ModelCard,
        ModelHistory,
        ModelList,
        PromotionSummary,
        RollbackSummary,
    )
    from rollyard.tasks.runs.garbage_collection import Collected
    from rollyard.tasks.runs.run_summary import RunSummary
    from rollyard.tasks.tracking.messages import TrackedRun

__all__ = [
    "Collected",
    "ComparisonSummary",
    "EvaluationSummary",
    "ExportSummary",
    "GroupCheck",
    "GroupFailed",
    "GroupSummary",
    "InputError",
    "Interrupted",
    "ModelCard",
    "ModelHistory",
    "ModelList",
    "Policy",
    "PromotionSummary",
    "ReportSummary",
    "RollbackSummary",
    "RolloutSummary",
    "RollyardError",
    "RunCheck",
    "RunSummary",
    "RunView",
    "SearchSummary",
    "TrackedRun",
    "Verification",
    "cancel",
    "check",
    "compare",
    "deploy",
    "evaluate",
    "export",
    "gc",
    "list_groups",
    "list_runs",
    "load_policy",
    "models",
    "open_run",
    "presets",
    "promote",
    "report",
    "rollback",
    "rollout",
    "run",
    "run_group",
    "show",
    "track",
    "tune",
    "verify",
]

_HOMES = {
    "api.checking": ["GroupCheck", "RunCheck", "check", "presets"],
    "api.deploying": ["deploy"],
    "api.models": ["compare", "models", "promote", "rollback"],
    "api.reporting": ["ReportSummary", "report"],
    "api.run_view": ["RunView", "open_run"],
    "api.runs": ["Verification", "cancel", "gc", "list_groups", "list_runs", "show", "verify"],
    "api.search": ["tune"],
    "api.snapshots": ["evaluate", "export", "rollout"],
    "api.tracking": ["track"],
    "api.training": ["load_policy", "run", "run_group"],
    "tasks.evaluation.policies": ["Policy"],
    "tasks.evaluation.summaries": ["EvaluationSummary", "RolloutSummary"],
    "tasks.exports.summaries": ["ExportSummary"],
    "tasks.groups.group_summary": ["GroupFailed", "GroupSummary"],
    "tasks.groups.search_summary": ["SearchSummary"],
    "tasks.registry.summaries": [
        "ComparisonSummary",
        "ModelCard",
        "ModelHistory",
        "ModelList",
        "PromotionSummary",
        "RollbackSummary",
    ],
    "tasks.runs.garbage_collection": ["Collected"],
    "tasks.runs.run_summary": ["RunSummary"],
    "tasks.tracking.messages": ["TrackedRun"],
}

libraries.set_defaults()


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"rollyard.{module}"), name)
    raise AttributeError(f"module 'rollyard' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Lets a notebook complete the names that have not been loaded."""
    return list(__all__)
