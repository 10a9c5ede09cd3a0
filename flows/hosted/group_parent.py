"""Being a group's parent."""

from collections.abc import Sequence
from typing import Any

from rollyard.core.errors import Revoked
from rollyard.flows.flow_run_states import rescheduled_by_a_signal
from rollyard.flows.groups.flow import enqueue, run_members
from rollyard.flows.groups.forkserver import open_forkserver
from rollyard.flows.groups.member import MemberOptions
from rollyard.flows.hosted import current_flow_run, parent
from rollyard.flows.hosted.context import deployed_bundle
from rollyard.flows.launch import member_imports
from rollyard.flows.placement.claims import require_pools
from rollyard.infra.stores import Store
from rollyard.tasks.config.loading import Source, combine
from rollyard.tasks.dependencies import bundles, pool_checks
from rollyard.tasks.groups import lifecycle
from rollyard.tasks.groups.group import Group, find_group, groups_of
from rollyard.tasks.groups.group_plan import plan_group
from rollyard.tasks.groups.group_summary import summarize_group
from rollyard.tasks.groups.request import GroupRequest, requested, sweep_of


def run(sources: Sequence[Source], name: str | None, store: Store, code: str) -> Any:
    """As `parent.run`, for one run or for a group."""
    existing = find_group(store, name) if name else None
    if not existing and not sweep_of(combine(sources)).makes_a_group:
        return parent.run(sources, name, store, code)
    owner = current_flow_run.owner()
    with rescheduled_by_a_signal():
        if existing and _has_held(existing, owner):
            group, attempt = existing, lifecycle.take_up(existing, owner)
        else:
            group, attempt = _admit(sources, name, store, _bundle(existing, store, code), owner)
        with lifecycle.holding(group, attempt):
            current_flow_run.rename(group.name)
            _conduct(group, attempt)
    return summarize_group(group).model_dump(mode="json")


def _has_held(group: Group, owner: str) -> bool:
    return owner in (group.state.owner, *group.state.revoked)


def _bundle(existing: Group | None, store: Store, code: str) -> bytes | None:
    if code or not existing:
        return deployed_bundle(store, code)
    return next(filter(None, map(bundles.bundle_of, existing.runs())), None)


def _admit(
    sources: Sequence[Source], name: str | None, store: Store, bundle: bytes | None, owner: str
) -> tuple[Group, str]:
    with bundles.working_in(bundle):
        request = requested(sources, name, store)
        assert isinstance(request, GroupRequest)  # a group's name is refused for a single run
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


def _conduct(group: Group, attempt: str) -> None:
    waiting = [run for run in group.runs() if run.state.status == "queued"]
    for run in waiting:
        pool_checks.require_release(run.state.release)
    with open_forkserver(
        member_imports([run.config for run in waiting], local=False)
    ) as forkserver:
        forkserver.await_imports()
        run_members(group, attempt, forkserver, MemberOptions(group.store.uri, hosted=True))
