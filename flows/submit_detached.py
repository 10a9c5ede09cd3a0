"""`--detach`: hands a whole run, or a group, over to the pipeline deployment."""

import logging
import time
from collections.abc import Callable

from rollyard.core.errors import InputError, RollyardError
from rollyard.flows import server
from rollyard.flows.groups.flow import enqueue, pack_bundles
from rollyard.flows.work_pools import requirements
from rollyard.flows.work_pools.pool_flow_run import PoolFlowRun
from rollyard.flows.work_pools.requirements import require_pools
from rollyard.flows.work_pools.supervisor import claim_with_pools
from rollyard.infra.flow_run_states import error_for
from rollyard.infra.stores import Store
from rollyard.tasks.dependencies.pool_checks import bundle_for
from rollyard.tasks.groups import lifecycle
from rollyard.tasks.groups.group import GroupState
from rollyard.tasks.groups.group_plan import GroupPlan
from rollyard.tasks.jobs import signals
from rollyard.tasks.planning.run_plan import RunPlan
from rollyard.tasks.runs.lease import Attempt, new_id
from rollyard.tasks.runs.run import open_run_handle
from rollyard.tasks.runs.state import RunState

logger = logging.getLogger(__name__)
_CONFIRM_SECONDS = 60


def detach(plan: RunPlan) -> None:
    """Returns once a pool has taken the run up, or after a minute in its queue."""
    _require_pipeline()
    owner = new_id()
    handle = claim_with_pools(plan, _bundle(plan), owner, queued=True)
    run, attempt = open_run_handle(handle), handle["attempt"]

    def note(flow_run: str | None) -> None:
        run.update(lambda state: state.queue_as(flow_run, attempt))

    def read() -> RunState:
        run.refresh()
        return run.state

    _hand_over(run.name, plan.store, owner, note, read, lambda e: run.release(attempt, e))


def detach_group(plan: GroupPlan) -> None:
    _require_pipeline()
    group, owner, bundles = plan.group, new_id(), pack_bundles(plan, _bundle)
    with signals.deferred():
        attempt = enqueue(plan, bundles, owner, queued=True)
        # From now on they wait for a pool, and no longer for this process.
        lifecycle.requeue(group, owner, Attempt(id="", host="", pid=0))

    def note(flow_run: str | None) -> None:
        group.update(lambda state: state.queue_as(flow_run, attempt))

    def read() -> GroupState:
        group.refresh()
        return group.state

    _hand_over(
        group.name,
        group.store,
        owner,
        note,
        read,
        lambda e: lifecycle.record_ending(group, attempt, e),
    )


def _require_pipeline() -> None:
    requirements.require_server("--detach")
    server.require_answer()
    requirements.require_pipeline_worker()


def _bundle(plan: RunPlan) -> bytes | None:
    require_pools(plan)
    return bundle_for(plan.config, plan.code, plan.store)


def _hand_over(
    name: str,
    store: Store,
    owner: str,
    note: Callable[[str | None], None],
    read: Callable[[], RunState | GroupState],
    fail: Callable[[RollyardError], None],
) -> None:
    """`note` records the flow run's id, `read` gives the state now, and `fail` ends the wait."""
    deadline = time.monotonic() + _CONFIRM_SECONDS
    with server.impatient_client() as client:
        child = PoolFlowRun(client, "parent")
        parameters: dict[str, object] = {"name": name, "store": store.uri}
        parameters |= {"preset": "none", "overrides": {}, "code": ""}  # not the deployment's
        child.submit(requirements.PIPELINE, owner, flow_run_name=name, parameters=parameters)
        note(child.id)
        while (entry := read()).status == "queued" and time.monotonic() < deadline:
            if child.has_ended:
                state, subject = child.state, "Handing the run over"
                error = RollyardError(f"{subject} failed: {child.cause()}")
                error = error_for(state, subject) if state and state.is_failed() else error
                fail(error)
                raise error
            time.sleep(0.5)
            child.poll()
    if entry.status == "queued":
        logger.warning("It is handed over, but has not started yet. %s", child.cause())
    elif entry.status == "failed":
        raise (InputError if entry.bad_input else RollyardError)(entry.error)
    logger.info("%s no longer needs this machine. Follow it with `rollyard show`.", name)
