"""Runs the flow of a run or a group in this process.

Prefect is imported late, so that the temporary server can start on one core while the imports
take another.
"""

import contextlib
import functools
import gc
import importlib
import os
from collections.abc import Callable, Sequence

from rollyard.agents.capabilities import preload
from rollyard.core.libraries import importing
from rollyard.envs.portable import main_code
from rollyard.flows import temporary_server
from rollyard.flows.groups.forkserver import open_forkserver
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.main_definitions import pickled_definitions
from rollyard.tasks.groups.group_plan import GroupPlan
from rollyard.tasks.groups.lifecycle import holding
from rollyard.tasks.jobs import signals
from rollyard.tasks.planning.run_plan import RunPlan, trains_in_its_parent
from rollyard.tasks.runs.lease import new_id


def run_in_foreground(plan: RunPlan) -> None:
    _start_server_early([plan])
    with signals.deferred(), contextlib.ExitStack() as stack:
        stack.callback(gc.unfreeze)
        with importing():
            from rollyard.flows import server
            from rollyard.flows.errors_and_cancellation import reraising_errors
            from rollyard.flows.pipeline import pipeline
            from rollyard.flows.work_pools.requirements import ready_bundle
            from rollyard.flows.work_pools.supervisor import claim_with_pools

            _require_own_server_if_named()
            bundle = ready_bundle(plan)
            signals.raise_if_pending()
            if plan.trains_here:
                preload(plan.config.agent)
        stack.enter_context(server.connection())
        signals.raise_if_pending()
        handle = claim_with_pools(plan, bundle)
        with reraising_errors(plan.run.name) as outcome:
            outcome.final_state = pipeline(handle, return_state=True)


def run_group_in_foreground(plan: GroupPlan) -> None:
    group, samples, registrations = plan.group, list(plan.samples.values()), plan.registrations()
    _start_server_early(samples)
    with signals.deferred(), contextlib.ExitStack() as stack:
        stack.callback(gc.unfreeze)
        imports = member_imports([sample.config for sample in samples], plan.local)
        forkserver = stack.enter_context(open_forkserver(imports))
        with importing():
            from rollyard.flows import server
            from rollyard.flows.groups.flow import enqueue, pack_bundles, run_group_flow
            from rollyard.flows.groups.member import MemberOptions
            from rollyard.flows.work_pools.requirements import ready_bundle

            _require_own_server_if_named()
            bundles = pack_bundles(plan, ready_bundle)
        forkserver.await_imports()
        stack.enter_context(server.connection())
        signals.raise_if_pending()
        attempt = enqueue(plan, bundles, new_id())
        options = MemberOptions(group.store.uri, plan.local, registrations=registrations)
        with holding(group, attempt):
            run_group_flow(group, attempt, forkserver, options)


def member_imports(configs: Sequence[RunConfig], local: bool) -> list[Callable[[], object]]:
    """Returns the imports that every member would otherwise make for itself.

    One of them hands over what no member could import: the code of this script or notebook.
    """
    agents = {c.agent.kind: c.agent for c in configs if trains_in_its_parent(c, local)}
    flows = functools.partial(importlib.import_module, "rollyard.flows.groups.member")
    own_code = functools.partial(main_code.receive, pickled_definitions(configs))
    return [flows, own_code, *(functools.partial(preload, agent) for agent in agents.values())]


def _start_server_early(plans: Sequence[RunPlan]) -> None:
    if not os.environ.get("PREFECT_API_URL") and not any(plan.placements for plan in plans):
        temporary_server.start()


def _require_own_server_if_named() -> None:
    from rollyard.flows import server

    if server.has_own_server():
        temporary_server.stop()
        server.require_answer()
