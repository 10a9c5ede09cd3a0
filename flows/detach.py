"""Handing a whole run over to the pipeline deployment."""

import logging
import time

from rollyard.core.errors import InputError, RollyardError
from rollyard.flows import pools, server
from rollyard.flows.children import Child
from rollyard.flows.claims import claim_with_pools, require_pools
from rollyard.flows.endings import error_for
from rollyard.tasks.records.log import new_id
from rollyard.tasks.runs.admission import Plan
from rollyard.tasks.runs.shipping import bundle_for, run_of
from rollyard.tasks.runs.tenure import record_ending

logger = logging.getLogger(__name__)
_CONFIRM_SECONDS = 60


def detach(plan: Plan) -> None:
    """Returns once a pool has taken the run up, or after a minute in its queue."""
    pools.require_server("--detach")
    server.require_answer()
    pools.require_pipeline_worker()
    require_pools(plan)
    owner = new_id()
    bundle = bundle_for(plan.config, plan.code, plan.store)
    ticket = claim_with_pools(plan, bundle, owner, queued=True)
    run, deadline = run_of(ticket), time.monotonic() + _CONFIRM_SECONDS
    with server.impatient_client() as client:
        child = Child(client, "parent")
        parameters: dict[str, object] = {"name": run.name, "store": plan.store.uri}
        parameters |= {"preset": "none", "overrides": {}, "code": ""}  # not the deployment's
        child.submit(pools.PIPELINE, owner, flow_run_name=run.name, parameters=parameters)
        run.update(lambda s: s.but(queued_as=child.id) if s.attempt.id == ticket["attempt"] else s)
        while run.state.status == "queued" and time.monotonic() < deadline:
            if child.has_ended:
                state, subject = child.state, "Handing the run over"
                error = RollyardError(f"{subject} failed: {child.cause()}")
                error = error_for(state, subject) if state and state.is_failed() else error
                record_ending(run, ticket["attempt"], error)
                raise error
            time.sleep(0.5)
            child.poll()
            run.log.refresh()
    if run.state.status == "queued":
        logger.warning("It is handed over, but has not started yet. %s", child.cause())
    elif run.state.status == "failed":
        raise (InputError if run.state.bad_input else RollyardError)(run.state.error)
    logger.info("%s no longer needs this machine. Follow it with `rollyard show`.", run.name)
