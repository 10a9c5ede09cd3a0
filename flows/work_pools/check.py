"""`rollyard check` on pools: a small job on each tries the store, and any GPU that is asked for."""

import contextlib
import logging
import time
import uuid
from typing import NotRequired

from typing_extensions import TypedDict

from rollyard.core.errors import InputError
from rollyard.core.gpus import Library, require_gpu
from rollyard.flows import server
from rollyard.flows.work_pools import requirements
from rollyard.flows.work_pools.pool_client import PoolClient, PoolFlowRun
from rollyard.infra.mpi.launcher import require_launcher
from rollyard.infra.stores import open_store
from rollyard.tasks.config.placement import Placement, Resources
from rollyard.tasks.dependencies import devices, pool_checks, provenance
from rollyard.tasks.planning.run_plan import RunPlan

logger = logging.getLogger(__name__)


class Probe(TypedDict):
    # The parameter of a job that only checks its pool. A docstring would show in Prefect's form.
    store: str
    key: str
    release: str
    rank_keys: NotRequired[list[str]]
    gpus: NotRequired[dict[str, Library | None]]


def answer_probe(probe: Probe) -> None:
    pool_checks.require_release(probe["release"])
    require_launcher(probe.get("rank_keys", []))
    store = open_store(probe["store"])
    pool_checks.require_in_sight(store, probe["key"])
    store.probe()
    for key, library in probe.get("gpus", {}).items():
        require_gpu(key, library)


def try_pools(plan: RunPlan) -> None:
    """Runs a probe on each pool, with its step's image. Only one for a GPU gets resources."""
    placements, store, seconds = plan.placements, plan.store, plan.config.jobs.start_seconds
    if server.has_own_server():
        server.require_answer()
    requirements.require_ready(placements)
    requirements.require_redis_in_reach(plan.config)
    pool_checks.bundle_for(plan.config, plan.code, store)
    probe = Probe(store=store.uri, key=f"_probe-{uuid.uuid4().hex}", release=provenance.release())
    distinct = {
        (p.pool, p.resources.image, p.key if p.resources.gpus else None): p
        for p in reversed(placements)
    }
    with server.impatient_client() as client, contextlib.ExitStack() as cleanup:
        store.write(probe["key"], b"")
        cleanup.callback(store.delete, probe["key"])
        pools = PoolClient(client)
        children: dict[PoolFlowRun, Placement] = {}
        cleanup.callback(lambda: pools.dismiss(one.id for one in children if not one.has_ended))
        for (pool, image, _), placement in distinct.items():
            logger.info("Trying the pool %s.", pool)
            steps = [step for p in placements if p.pool == pool for step in p.steps]
            keys = plan.config.rank_keys(steps, pooled=True)
            gpus = devices.gpus_of_job(plan.config, placement.steps, placement.actor is not None)
            asked = placement.resources if gpus else Resources(image=image)
            children[child := pools.follow(PoolFlowRun(pool))] = placement
            request = {
                "idempotency_key": uuid.uuid4().hex,
                "name": "check",
                "parameters": {"probe": {**probe, "rank_keys": keys, "gpus": gpus}},
                "job_variables": requirements.job_variables(asked),
            }
            pools.submit(requirements.step_deployment(pool), {child: request})
        deadline = time.monotonic() + seconds
        for child, placement in children.items():
            while not child.has_ended and time.monotonic() < deadline:
                time.sleep(1)
                pools.poll()
            _require_success(pools, child, placement, seconds)


def _require_success(
    pools: PoolClient, child: PoolFlowRun, placement: Placement, seconds: float
) -> None:
    state, subject = child.state, f"{placement.key}.pool: a probe job on {placement.pool}"
    if not child.has_ended:
        limit = f"{seconds:g} s (jobs.start_seconds)"
        raise InputError(f"{subject} did not finish within {limit}. {pools.cause(child)}")
    if not state or not state.is_completed():
        cause = state.message if state and state.is_failed() else pools.cause(child)
        raise InputError(f"{subject} failed: {cause}")
