"""A deployed flow as the parent of a run or a group: it plans, claims and runs the pipeline."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from rollyard.agents.capabilities import preload
from rollyard.core.errors import InputError, Revoked
from rollyard.core.libraries import importing
from rollyard.flows.artifacts import showing
from rollyard.flows.deployments import flow_runs
from rollyard.flows.deployments.flow_runs import current_flow_run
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
from rollyard.tasks.groups.group_plan import GroupPlan, plan_group
from rollyard.tasks.groups.request import GroupRequest, requested, requested_config, sweep_of
from rollyard.tasks.groups.search_plan import plan_search
from rollyard.tasks.groups.search_request import requested_search
from rollyard.tasks.groups.search_summary import summarize_group_or_search
from rollyard.tasks.jobs import signals
from rollyard.tasks.planning import run_plan
from rollyard.tasks.runs.lease import Leased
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
    fresh: bool = False,
    accept_changes: bool = False,
) -> Any:
    """Runs the pipeline. `check` is called before and `finish` after, both in the user's code."""
    owner = flow_runs.owner()
    existing = RunIndex(store).newest(check_name(name)) if name else None
    if not existing and not any(sources):
        lack = f"This pool sees no run {name} in {store.uri}. " if name else ""
        raise InputError(f"{lack}Choose a preset, or give env.id, agent.kind and steps.")
    is_ours = existing is not None and existing.state.owner == owner
    if existing and _has_held(existing, owner):
        fresh = False  # this flow run has started the run, and now resumes it
        _reinstate_after_a_retry([existing], owner)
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
                plan = run_plan.plan(config, store, name, fresh, accept_changes)
                flow_runs.require_first_submission(plan.run.name)
                flow_runs.rename(plan.run.name)
                _execute(plan, bundle, owner)
            return finish(plan.reopened())
    except Exception as error:
        if existing and is_ours:  # or a detached run would stay queued
            existing.update(functools.partial(_end_if_queued, owner, error))
        raise


def _execute(plan: run_plan.RunPlan, bundle: bytes | None, owner: str) -> None:
    for earlier in RunIndex(plan.store).generations(plan.run.name)[:-1]:
        if _has_held(earlier, owner):  # --fresh has come between
            raise Revoked
    if plan.finished:
        logger.info("%s is already complete. Raise steps to extend it.", plan.run.name)
        with showing(plan.reopened()):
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
    sources: Sequence[Source],
    name: str | None,
    store: Store,
    code: str,
    fresh: bool,
    accept_changes: bool,
    trials: int | None,
) -> Any:
    """Runs a search or a group if the parameters stand for one, and otherwise a single run."""
    existing = find_group(store, name) if name else None
    if not existing and trials is None and not sweep_of(combine(sources)).makes_a_group:
        return run_as_parent(sources, name, store, code, fresh=fresh, accept_changes=accept_changes)
    owner = flow_runs.owner()
    with rescheduled_by_a_signal():
        if existing and _has_held(existing, owner):
            _reinstate_after_a_retry([existing, *existing.runs()], owner)
            group, attempt = existing, lifecycle.take_up(existing, owner)
        else:
            bundle = _group_bundle(existing, store, code)
            with bundles.working_in(bundle):
                if trials is not None or (existing and existing.state.search):
                    search = requested_search(sources, name, store, trials)
                    require_written_order(search.config, current_flow_run().parameters)
                    plan = plan_search(search, store, name, fresh, accept_changes, local=False)
                else:
                    request = _requested_group(sources, name, store)
                    plan = plan_group(request, store, name, fresh, accept_changes, local=False)
                group, attempt = plan.group, _claim_group(plan, bundle, owner)
        with lifecycle.holding(group, attempt):
            flow_runs.rename(group.name)
            _run_group(group, attempt)
    return summarize_group_or_search(group).model_dump(mode="json")


def _has_held(work: Run | Group, owner: str) -> bool:
    return owner in (work.state.owner, *work.state.revoked)


def _reinstate_after_a_retry(held: Sequence[Leased[Any]], owner: str) -> None:
    """A cancel bars a flow run that Prefect starts again by itself, but not one that is retried."""
    if any(owner in work.state.revoked for work in held) and flow_runs.was_retried():
        for work in held:
            work.update(lambda state: state.reinstate(owner))


def _group_bundle(existing: Group | None, store: Store, code: str) -> bytes | None:
    if code or not existing:
        return deployed_bundle(store, code)
    return next(filter(None, map(bundles.bundle_of, existing.runs())), None)


def _requested_group(sources: Sequence[Source], name: str | None, store: Store) -> GroupRequest:
    request = requested(sources, name, store)
    if not isinstance(request, GroupRequest):
        raise InputError(
            f"{name} is the name of a group. Give its sweep, or no config at all, to resume it. "
            "For a single run, choose another --name."
        )
    for recipe in request.recipes:
        require_written_order(recipe.config, current_flow_run().parameters)
    return request


def _claim_group(plan: GroupPlan, bundle: bytes | None, owner: str) -> str:
    """Returns the attempt's id."""
    flow_runs.require_first_submission(plan.group.name)
    for earlier in groups_of(plan.group.store).generations(plan.group.name)[:-1]:
        if _has_held(earlier, owner):  # --fresh has come between
            raise Revoked
    if not plan.is_new and _has_held(plan.group, owner):  # it is retried, and has no `name`
        return lifecycle.take_up(plan.group, owner)
    plan.require_startable()
    for sample in plan.samples.values():
        require_pools(sample)
    return enqueue(plan, dict.fromkeys(plan.samples, bundle), owner)


def _run_group(group: Group, attempt: str) -> None:
    waiting = [run for run in group.runs() if run.state.status == "queued"]
    for run in waiting:
        pool_checks.require_release(run.state.release)
    imports = member_imports([run.config for run in waiting], local=False)
    with open_forkserver(imports) as forkserver:
        forkserver.await_imports()
        run_members(group, attempt, forkserver, MemberOptions(group.store.uri, on_pool=True))
