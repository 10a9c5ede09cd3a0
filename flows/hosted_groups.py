"""Being a group's parent on a pool."""

from collections.abc import Sequence
from typing import Any

from prefect import states
from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext

from rollyard.core.errors import Cancelled, Interrupted, Revoked
from rollyard.flows import groups, hosted
from rollyard.flows.claims import require_pools
from rollyard.flows.launch import member_imports
from rollyard.flows.member import Setting
from rollyard.flows.nursery import open_nursery
from rollyard.infra.stores import Store
from rollyard.tasks import interrupts
from rollyard.tasks.config.sources import Source, combine
from rollyard.tasks.groups import tenure
from rollyard.tasks.groups.admission import plan_group
from rollyard.tasks.groups.records import Group, find_group, groups_of
from rollyard.tasks.groups.requests import Request, requested, sweep_of
from rollyard.tasks.groups.summary import summarize_group
from rollyard.tasks.runs import bundles, shipping


def run(sources: Sequence[Source], name: str | None, store: Store, code: str) -> Any:
    """As `hosted.run`, for one run or for a group."""
    existing = find_group(store, name) if name else None
    if not existing and not sweep_of(combine(sources)).makes_a_group:
        return hosted.run(sources, name, store, code)
    context = FlowRunContext.get()
    assert context and context.flow_run
    owner = context.flow_run.idempotency_key or str(context.flow_run.id)
    try:
        with interrupts.deferred():
            if existing and _has_held(existing, owner):
                group, attempt = existing, tenure.take_up(existing, owner)
            else:
                group, attempt = _admit(sources, name, store, _bundle(existing, store, code), owner)
            with tenure.holding(group, attempt):
                with get_client(sync_client=True) as client:
                    client.set_flow_run_name(context.flow_run.id, group.name)
                _conduct(group, attempt)
    except Interrupted as error:
        if isinstance(error, Cancelled):
            raise
        return states.AwaitingRetry(message=f"{error} It resumes where it has saved.")
    return summarize_group(group).model_dump(mode="json")


def _has_held(group: Group, owner: str) -> bool:
    return owner in (group.state.owner, *group.state.revoked)


def _bundle(existing: Group | None, store: Store, code: str) -> bytes | None:
    if code or not existing:
        return hosted.deployed_bundle(store, code)
    return next(filter(None, map(shipping.bundle_of, existing.runs())), None)


def _admit(
    sources: Sequence[Source], name: str | None, store: Store, bundle: bytes | None, owner: str
) -> tuple[Group, str]:
    with bundles.working_in(bundle):
        request = requested(sources, name, store)
        assert isinstance(request, Request)  # a group's name is refused for a single run
        plan = plan_group(request, store, name, fresh=False, accept_changes=False, local=False)
        for earlier in groups_of(store).generations(plan.group.name)[:-1]:
            if _has_held(earlier, owner):  # --fresh has come between
                raise Revoked
        if not plan.is_new and _has_held(plan.group, owner):  # it is retried, and has no `name`
            return plan.group, tenure.take_up(plan.group, owner)
        plan.require_startable()
        for sample in plan.samples.values():
            require_pools(sample)
        return plan.group, groups.enqueue(plan, dict.fromkeys(plan.samples, bundle), owner)


def _conduct(group: Group, attempt: str) -> None:
    waiting = [run for run in group.runs() if run.state.status == "queued"]
    for run in waiting:
        shipping.require_release(run.state.release)
    with open_nursery(member_imports([run.config for run in waiting], local=False)) as nursery:
        nursery.await_imports()
        groups.conduct_group(group, attempt, nursery, Setting(group.store.uri, hosted=True))
