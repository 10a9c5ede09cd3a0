"""A deployed flow as the parent of a run or a group: it plans, claims and runs the pipeline."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from rollyard.agents.capabilities import preload
from rollyard.core.errors import InputError, Revoked
from rollyard.core.libraries import importing
from rollyard.flows.deployments.key_order import require_written_order
from rollyard.flows.deployments.parameters import deployed_bundle
from rollyard.flows.errors_and_cancellation import rescheduled_by_a_signal
from rollyard.flows.executor import PrefectExecutor
from rollyard.flows.foreground import member_imports
from rollyard.flows.groups.flow import enqueue, run_members
from rollyard.flows.groups.forkserver import open_forkserver
from rollyard.flows.groups.member import MemberOptions
from rollyard.flows.logs import logging_prints
from rollyard.flows.pipeline import open_parent_job, run_rounds
from rollyard.flows.work_pools.requirements import require_pools
from rollyard.flows.work_pools.supervisor import claim_with_pools
from rollyard.infra.stores import Store
from rollyard.tasks.config.loading import Source, combine
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies import bundles, pool_checks
from rollyard.tasks.groups import lifecycle
from rollyard.tasks.groups.group import Group, find_group, groups_of
from rollyard.tasks.groups.group_plan import plan_group
from rollyard.tasks.groups.group_summary import summarize_group
from rollyard.tasks.groups.request import GroupRequest, requested, requested_config, sweep_of
from rollyard.tasks.jobs import signals
from rollyard.tasks.planning import run_plan
from rollyard.tasks.runs.lookup import RunIndex, check_name
from rollyard.tasks.runs.run import Run
from rollyard.tasks.runs.run_summary import summarize
from rollyard.tasks.runs.state import RunState

logger = logging.getLogger(__name__)


def run_as_parent(
    sources: Sequence[Source],
    name: str | None,
    store: Store,
    code: str,
    check: Callable[[RunConfig], None] = lambda _: None,
    finish: Callable[[Run], Any] = lambda done: summarize(done).model_dump(mode="json"),
) -> Any:
    """Runs the pipeline. `check` is called before and `finish` after, both in the user's code."""
    owner = _owner()
    existing = RunIndex(store).newest(check_name(name)) if name else None
    if not existing and not any(sources):
        lack = f"This pool sees no run {name} in {store.uri}. " if name else ""
        raise InputError(f"{lack}Choose a preset, or give env.id, agent.kind and steps.")
    is_ours = existing is not None and existing.state.owner == owner
    try:
        if existing and is_ours and existing.state.status == "queued":
            pool_checks.require_release(existing.state.release)
        own = bundles.bundle_of(existing) if existing and (is_ours or not code) else None
        bundle = own or deployed_bundle(store, code)
        with bundles.working_in(bundle):
            with rescheduled_by_a_signal():
                config = requested_config(sources, name, store)
                require_written_order(config, current_flow_run().parameters)
                check(config)
                plan = run_plan.plan(config, store, name, False, False)
                _rename_flow_run(plan.run.name)
                _execute(plan, bundle, owner)
            return finish(plan.reopened())
    except Exception as error:
        if existing and is_ours:  # or a detached run would stay queued
            existing.update(functools.partial(_end_if_queued, owner, error))
        raise


def _execute(plan: run_plan.RunPlan, bundle: bytes | None, owner: str) -> None:
    for earlier in RunIndex(plan.store).generations(plan.run.name)[:-1]:
        if owner in (earlier.state.owner, *earlier.state.revoked):  # --fresh has come between
            raise Revoked
    if plan.finished:
        logger.info("%s is already complete. Raise steps to extend it.", plan.run.name)
        return
    require_pools(plan)
    plan.require_launcher()
    plan.prepare_process()
    if plan.trains_here:
        with importing():
            preload(plan.config.agent)
    signals.raise_if_pending()
    with logging_prints(plan.config), open_parent_job(claim_with_pools(plan, bundle, owner)) as job:
        run_rounds(job, PrefectExecutor(job))


def _end_if_queued(owner: str, error: Exception, state: RunState) -> RunState:
    return state.end(error) if (state.owner, state.status) == (owner, "queued") else state


def run_or_group_as_parent(
    sources: Sequence[Source], name: str | None, store: Store, code: str
) -> Any:
    """Runs a group if the name or the config stands for one, and otherwise a single run."""
    existing = find_group(store, name) if name else None
    if not existing and not sweep_of(combine(sources)).makes_a_group:
        return run_as_parent(sources, name, store, code)
    owner = _owner()
    with rescheduled_by_a_signal():
        if existing and _has_held(existing, owner):
            group, attempt = existing, lifecycle.take_up(existing, owner)
        else:
            bundle = _group_bundle(existing, store, code)
            group, attempt = _plan_and_enqueue(sources, name, store, bundle, owner)
        with lifecycle.holding(group, attempt):
            _rename_flow_run(group.name)
            _run_group(group, attempt)
    return summarize_group(group).model_dump(mode="json")


def _has_held(group: Group, owner: str) -> bool:
    return owner in (group.state.owner, *group.state.revoked)


def _group_bundle(existing: Group | None, store: Store, code: str) -> bytes | None:
    if code or not existing:
        return deployed_bundle(store, code)
    return next(filter(None, map(bundles.bundle_of, existing.runs())), None)


def _plan_and_enqueue(
    sources: Sequence[Source], name: str | None, store: Store, bundle: bytes | None, owner: str
) -> tuple[Group, str]:
    with bundles.working_in(bundle):
        request = requested(sources, name, store)
        assert isinstance(request, GroupRequest)  # a group's name is refused for a single run
        for recipe in request.recipes:
            require_written_order(recipe.config, current_flow_run().parameters)
        plan = plan_group(request, store, name, fresh=False, accept_changes=False, local=False)
        for earlier in groups_of(store).generations(plan.group.name)[:-1]:
            if _has_held(earlier, owner):  # --fresh has come between
                raise Revoked
        if not plan.is_new and _has_held(plan.group, owner):  # it is retried, and has no `name`
            return plan.group, lifecycle.take_up(plan.group, owner)
        plan.require_startable()
        for sample in plan.samples.values():
            require_pools(sample)
        return plan.group, enqueue(plan, dict.fromkeys(plan.samples, bundle), owner)


def _run_group(group: Group, attempt: str) -> None:
    waiting = [run for run in group.runs() if run.state.status == "queued"]
    for run in waiting:
        pool_checks.require_release(run.state.release)
    imports = member_imports([run.config for run in waiting], local=False)
    with open_forkserver(imports) as forkserver:
        forkserver.await_imports()
        run_members(group, attempt, forkserver, MemberOptions(group.store.uri, on_pool=True))


def current_flow_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context and context.flow_run
    return context.flow_run


def _owner() -> str:
    """Returns this flow run's name in a run's log. `--detach` chooses it before submitting."""
    return current_flow_run().idempotency_key or str(current_flow_run().id)


def _rename_flow_run(name: str) -> None:
    with get_client(sync_client=True) as client:
        client.set_flow_run_name(current_flow_run().id, name)
