"""`--detach`: hands a whole run, or a group, over to the pipeline deployment."""

import functools
import logging
import time
from collections.abc import Callable

from rollyard.core.errors import RollyardError
from rollyard.flows import server
from rollyard.flows.groups.flow import enqueue, pack_bundles
from rollyard.flows.work_pools import requirements
from rollyard.flows.work_pools.pool_client import PoolClient, PoolFlowRun
from rollyard.flows.work_pools.supervisor import claim_with_pools
from rollyard.infra.flow_run_states import error_for
from rollyard.infra.stores import Store
from rollyard.tasks.dependencies.pool_checks import bundle_for
from rollyard.tasks.groups import lifecycle
from rollyard.tasks.groups.group_plan import GroupPlan
from rollyard.tasks.jobs import signals
from rollyard.tasks.planning.run_plan import RunPlan
from rollyard.tasks.runs.lease import NOBODY, Leased, S, new_id
from rollyard.tasks.runs.run import open_run_handle

logger = logging.getLogger(__name__)
_CONFIRM_SECONDS = 60


def detach(plan: RunPlan) -> None:
    """Returns once a pool has taken the run up, or after a minute in its queue."""
    _require_pipeline()
    owner = new_id()
    handle = claim_with_pools(plan, _bundle(plan), owner, queued=True)
    run, attempt = open_run_handle(handle), handle["attempt"]
    _hand_over(run, plan.store, owner, attempt, functools.partial(run.release, attempt))


def detach_group(plan: GroupPlan) -> None:
    _require_pipeline()
    group, owner, bundles = plan.group, new_id(), pack_bundles(plan, _bundle)
    with signals.deferred():
        attempt = enqueue(plan, bundles, owner, queued=True)
        # From now on they wait for a pool, and no longer for this process.
        lifecycle.requeue(group, owner, NOBODY)
    fail = functools.partial(lifecycle.record_ending, group, attempt)
    _hand_over(group, group.store, owner, attempt, fail)


def _require_pipeline() -> None:
    requirements.require_server("--detach")
    server.require_answer()
    requirements.require_pipeline_worker()


def _bundle(plan: RunPlan) -> bytes | None:
    requirements.require_pools(plan)
    return bundle_for(plan.config, plan.code, plan.store)


def _hand_over(
    queued: Leased[S], store: Store, owner: str, attempt: str, fail: Callable[[RollyardError], None]
) -> None:
    """Submits the flow run, and waits for its start. If it ends first, `fail` records why."""
    name, deadline = queued.name, time.monotonic() + _CONFIRM_SECONDS
    with server.impatient_client() as client:
        pools = PoolClient(client)
        child = pools.follow(PoolFlowRun("parent"))
        parameters: dict[str, object] = {"name": name, "store": store.uri}
        parameters |= {"preset": "none", "overrides": "", "code": ""}  # not the deployment's
        request = {"idempotency_key": owner, "name": name, "parameters": parameters}
        pools.submit(requirements.PIPELINE, {child: request})
        queued.update(lambda state: state.queue_as(child.id, attempt))
        while queued.refresh().status == "queued" and time.monotonic() < deadline:
            if child.has_ended:
                ending, subject = child.state, "Handing the run over"
                error = RollyardError(f"{subject} failed: {pools.cause(child)}")
                error = error_for(ending, subject) if ending and ending.is_failed() else error
                fail(error)
                raise error
            time.sleep(0.5)
            pools.poll()
        if queued.state.status == "queued":
            logger.warning("It is handed over, but has not started yet. %s", pools.cause(child))
    if queued.state.status == "failed":
        queued.state.raise_if_ended()
    logger.info("%s no longer needs this machine. Follow it with `rollyard show`.", name)
