"""Claiming a run that may have jobs on pools."""

from rollyard.flows import pools
from rollyard.flows.supervisor import dismiss_unstarted
from rollyard.tasks.runs.admission import Plan
from rollyard.tasks.runs.claims import claim
from rollyard.tasks.runs.shipping import Ticket, bundle_for, run_of


def require_pools(plan: Plan) -> None:
    """Jobs that are under way can do without their workers."""
    state = None if plan.trial else plan.run.state
    pools.require_ready(plan.placements, needs_workers=not (state and state.is_live and state.jobs))


def ready_bundle(plan: Plan) -> bytes | None:
    """What the plan's jobs need of the working directory, if their pools are ready."""
    if not plan.placements:
        return None
    require_pools(plan)
    return bundle_for(plan.config, plan.code, plan.store)


def claim_with_pools(
    plan: Plan, bundle: bytes | None, owner: str | None = None, queued: bool = False
) -> Ticket:
    earlier = [] if plan.trial else plan.reopened().state.jobs
    ticket = claim(plan, bundle, owner, queued)
    if earlier:
        kept = {order.id for order in run_of(ticket).state.jobs}
        dismiss_unstarted([order for order in earlier if order.id not in kept])
    return ticket
