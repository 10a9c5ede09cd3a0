"""Starting and resuming runs and groups, and loading a policy."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

from rollyard.api.notebook import inline_progress
from rollyard.core.errors import InputError
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.config.callables import by_name
from rollyard.tasks.config.loading import Source
from rollyard.tasks.groups.request import GroupRequest, requested

if TYPE_CHECKING:
    from rollyard.tasks.evaluation.policies import Policy
    from rollyard.tasks.groups.group_plan import GroupPlan
    from rollyard.tasks.groups.group_summary import GroupSummary
    from rollyard.tasks.planning.run_plan import RunPlan
    from rollyard.tasks.runs.run_summary import RunSummary

logger = logging.getLogger(__name__)
Location: TypeAlias = str | os.PathLike[str]


def run(
    *config: Source,
    name: str | None = None,
    store: Location | None = None,
    fresh: bool = False,
    accept_changes: bool = False,
    local: bool = False,
    detach: bool = False,
) -> "RunSummary":
    """Run the pipeline, or resume it, as `rollyard run` does.

    Args:
        config: Presets, YAML files and mappings, merged from left to right, and then
            `key.path=value` overrides. A mapping may hold a class or function in place of its name.
        name: The run's name. By default, one made from the config.
        store: A directory or `s3://bucket/prefix`. By default `ROLLYARD_STORE`, else `./runs`.
        fresh: Start anew although the run exists. The old one is kept.
        accept_changes: Go on although the environment's code or files have changed.
        local: Ignore every step's pool, and run in this process.
        detach: Hand the whole run over to Prefect, and return once a pool has taken it up.

    Raises:
        InputError: The config, the environment or the store has to be corrected.
        Interrupted: Ctrl-C, SIGTERM or a cancel stopped the run, which the same call resumes.
        RollyardError: Any other failure; also the base of those two.
    """
    with inline_progress():
        plan = plan_run(config, name, open_store(store), fresh, accept_changes, local)
        return execute(plan, detach)


def run_group(
    *config: Source,
    seeds: Iterable[int] | str | None = None,
    name: str | None = None,
    store: Location | None = None,
    fresh: bool = False,
    accept_changes: bool = False,
    local: bool = False,
    detach: bool = False,
) -> "GroupSummary":
    """Run several seeds or a sweep, or resume them, as `rollyard run --seeds` does.

    The other arguments and errors are those of `run`, and hold for the group and all its members.

    Args:
        config: As for `run`, with a `sweep` section or without.
        seeds: In place of `sweep.seeds`, such as `range(5)` or `"0-4"`.

    Raises:
        GroupFailed: Some members did not complete. Its `summary` holds them, and the others.
    """
    with inline_progress():
        opened = open_store(store)
        request = requested(by_name(config), name, opened, seeds)
        if not isinstance(request, GroupRequest):
            raise InputError(
                "A group needs `seeds`, or a sweep section with seeds, a grid or sets."
            )

        from rollyard.tasks.groups.group_plan import plan_group

        plan = plan_group(request, opened, name, fresh, accept_changes, local)
        return execute_group(plan, detach)


def load_policy(
    ref: Location,
    *,
    store: Location | None = None,
    deterministic: bool | None = None,
    seed: int | None = None,
    task: int | None = None,
    subpolicy: int | None = None,
) -> "Policy":
    """Load a snapshot's policy. Nothing that the snapshot names is imported or run.

    Args:
        ref: `RUN` (its best snapshot), `RUN@latest`, `RUN@STEP`, `model:NAME@production`, or a
            snapshot's path or URI.
        store: Where to look for `RUN`.
        deterministic: Take the most likely action. By default, as the run was evaluated.
        seed: For sampled actions.
        task: For MLSH: act with the master that was adapted to this task. By default, task 0.
        subpolicy: For MLSH: have this sub-policy act throughout.
    """
    from rollyard.core.player_names import names_a_model
    from rollyard.tasks.evaluation.policies import Policy
    from rollyard.tasks.records.model_registry import find_version
    from rollyard.tasks.runs.lookup import find_snapshot

    name, opened = os.fspath(ref), open_store(store)
    options = deterministic, seed, task, subpolicy
    if names_a_model(name):
        model, version = find_version(name, opened)
        return Policy(model.snapshot(version), *options, version.number)
    return Policy(find_snapshot(name, opened), *options)


def plan_run(
    sources: Sequence[Source],
    name: str | None,
    store: Store,
    fresh: bool,
    accept_changes: bool,
    local: bool = False,
) -> "RunPlan":
    request = requested(by_name(sources), name, store)
    if isinstance(request, GroupRequest):
        raise InputError(
            "sweep: this is a group of runs. Call rollyard.run_group, or add 'sweep=off'."
        )

    from rollyard.tasks.planning.run_plan import plan

    return replace(plan(request, store, name, fresh, accept_changes), local=local)


def plan_any(
    sources: Sequence[Source],
    name: str | None,
    seeds: object,
    store: Store,
    fresh: bool,
    accept_changes: bool,
    local: bool,
) -> "RunPlan | GroupPlan":
    """Plan a run or, with seeds or a sweep, a group."""
    request = requested(by_name(sources), name, store, seeds)

    from rollyard.tasks.groups.group_plan import plan_group
    from rollyard.tasks.planning.run_plan import plan

    if isinstance(request, GroupRequest):
        return plan_group(request, store, name, fresh, accept_changes, local)
    return replace(plan(request, store, name, fresh, accept_changes), local=local)


def execute(plan: "RunPlan", detached: bool) -> "RunSummary":
    from rollyard.tasks.runs.run_summary import summarize

    _require_one_place(plan.local, detached)
    if plan.finished:
        logger.info("%s is already complete. Raise steps to extend it.", plan.run.name)
        return summarize(plan.reopened())
    if not detached:
        plan.require_launcher()
        plan.prepare_process()
    logger.info("Starting %s in %s.", plan.run.name, plan.run.folder.uri)
    if detached:
        from rollyard.flows.submit_detached import detach

        detach(plan)
    else:
        from rollyard.flows.foreground import run_in_foreground

        run_in_foreground(plan)
    return summarize(plan.reopened())


def execute_group(plan: "GroupPlan", detached: bool) -> "GroupSummary":
    from rollyard.tasks.groups.group_summary import summarize_group
    from rollyard.tasks.groups.lifecycle import settle
    from rollyard.tasks.reports.publishing import publish_group

    _require_one_place(plan.local, detached)
    group = plan.group
    if not plan.pending:
        more = "Add trials" if plan.search else "Add seeds, or raise steps,"
        logger.info("%s is already complete. %s to extend it.", group.name, more)
        settle(plan, publish_group)
        return summarize_group(group)
    if not detached:
        plan.require_startable()
    logger.info("Starting the group %s in %s.", group.name, group.store.uri)
    if detached:
        from rollyard.flows.submit_detached import detach_group

        detach_group(plan)
    else:
        from rollyard.flows.foreground import run_group_in_foreground

        run_group_in_foreground(plan)
    return summarize_group(group)


def _require_one_place(local: bool, detached: bool) -> None:
    if detached and local:
        raise InputError("--local runs here and --detach elsewhere. Give one of them.")
