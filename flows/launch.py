"""Running a pipeline's or a group's flow in this process, with as little waiting as possible."""

import contextlib
import functools
import gc
import importlib
import os
from collections.abc import Callable, Sequence

from rollyard.core.libraries import importing
from rollyard.flows import temporary_server
from rollyard.flows.groups.forkserver import open_nursery
from rollyard.tasks.config.model import RunConfig
from rollyard.tasks.groups.group_plan import GroupPlan
from rollyard.tasks.groups.lease import holding
from rollyard.tasks.jobs import signals
from rollyard.tasks.planning.run_plan import Plan, trains_in_its_parent
from rollyard.tasks.records.run_state import new_id
from rollyard.tasks.runs.run import Ticket


def launch(plan: Plan) -> None:
    _start_server_early([plan])
    with signals.deferred(), contextlib.ExitStack() as stack:
        stack.callback(gc.unfreeze)
        with importing():
            from rollyard.flows import server
            from rollyard.flows.pipeline import conduct
            from rollyard.flows.placement.claims import claim_with_pools, ready_bundle
            from rollyard.flows.running import run_flow

            _require_own_server_if_named()
            bundle = ready_bundle(plan)
            signals.raise_if_pending()
            if plan.trains_here:
                plan.config.agent.preload()
        stack.enter_context(server.connection())
        signals.raise_if_pending()
        run_flow(claim_with_pools(plan, bundle), conduct)


def launch_group(plan: GroupPlan) -> None:
    group, samples, registrations = plan.group, list(plan.samples.values()), plan.registrations()
    _start_server_early(samples)
    with signals.deferred(), contextlib.ExitStack() as stack:
        stack.callback(gc.unfreeze)
        imports = member_imports([sample.config for sample in samples], plan.local)
        nursery = stack.enter_context(open_nursery(imports))
        with importing():
            from rollyard.flows import server
            from rollyard.flows.groups.flow import conduct_group, enqueue, pack
            from rollyard.flows.groups.member import Setting
            from rollyard.flows.placement.claims import ready_bundle
            from rollyard.flows.running import run_flow

            _require_own_server_if_named()
            bundles = pack(plan, ready_bundle)
        nursery.await_imports()
        stack.enter_context(server.connection())
        signals.raise_if_pending()
        attempt = enqueue(plan, bundles, new_id())
        setting = Setting(group.store.uri, plan.local, registrations=registrations)
        with holding(group, attempt):
            run_flow(
                Ticket(run=group.name, uri=group.folder.uri, attempt=attempt),
                lambda _: conduct_group(group, attempt, nursery, setting),
            )


def member_imports(configs: Sequence[RunConfig], local: bool) -> list[Callable[[], object]]:
    """What every member would otherwise import for itself."""
    agents = {c.agent.kind: c.agent for c in configs if trains_in_its_parent(c, local)}
    flows = functools.partial(importlib.import_module, "rollyard.flows.groups.member")
    return [flows, *(agent.preload for agent in agents.values())]


def _start_server_early(plans: Sequence[Plan]) -> None:
    """On one core, while the imports take the other."""
    if not os.environ.get("PREFECT_API_URL") and not any(plan.placements for plan in plans):
        temporary_server.start()


def _require_own_server_if_named() -> None:
    from rollyard.flows import server

    if server.has_own_server():
        temporary_server.stop()
        server.require_answer()
