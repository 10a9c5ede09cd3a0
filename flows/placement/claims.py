"""Claiming a run that may have jobs on pools."""

from rollyard.flows.placement import pools
from rollyard.flows.placement.supervisor import dismiss
from rollyard.tasks.dependencies.pool_checks import bundle_for
from rollyard.tasks.planning.claim import claim
from rollyard.tasks.planning.run_plan import RunPlan
from rollyard.tasks.runs.run import RunHandle, open_run_handle


def require_pools(plan: RunPlan) -> None:
    """Jobs that are under way can do without their workers."""
    state = None if plan.env_check else plan.run.state
    pools.require_ready(plan.placements, needs_workers=not (state and state.is_live and state.jobs))
    if plan.placements:
        pools.require_redis_in_reach(plan.config)


def ready_bundle(plan: RunPlan) -> bytes | None:
    """What the plan's jobs need of the working directory, if their pools are ready."""
    if not plan.placements:
        return None
    require_pools(plan)
    return bundle_for(plan.config, plan.code, plan.store)


def claim_with_pools(
    plan: RunPlan, bundle: bytes | None, owner: str | None = None, queued: bool = False
) -> RunHandle:
    before = None if plan.env_check else plan.reopened().state
    handle = claim(plan, bundle, owner, queued)
    if before and before.unstarted:
        wanted = {order.flow_run for order in open_run_handle(handle).state.jobs}
        wanted |= {before.queued_as} if before.owner == owner else set()
        dismiss([flow_run for flow_run in before.unstarted if flow_run not in wanted])
    return handle
