"""What Rollyard needs of a work pool, whatever its type."""

import logging
from typing import Any

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import WorkerFilter, WorkerFilterStatus
from prefect.client.schemas.objects import WorkerStatus, WorkPool
from prefect.exceptions import ObjectNotFound

from rollyard.core.errors import InputError, suggest
from rollyard.flows.server import has_own_server
from rollyard.tasks.config.placement import Placement, Resources

logger = logging.getLogger(__name__)
PIPELINE = "rollyard/pipeline"
STEP_FLOW = "rollyard-step"


def step_deployment(pool: str) -> str:
    return f"{STEP_FLOW}/{pool}"


def job_variables(resources: Resources) -> dict[str, Any]:
    """A pool's job template takes resources under their own names."""
    started_by_the_job = {"ranks", "env_runners", "learners"}
    return resources.model_dump(mode="json", exclude_defaults=True, exclude=started_by_the_job)


def require_server(what: str) -> None:
    if not has_own_server():
        raise InputError(
            f"{what} needs a Prefect server. Set PREFECT_API_URL; `rollyard up` starts one."
        )


def require_ready(placements: list[Placement], needs_workers: bool = True) -> None:
    for placement in placements:
        key = placement.steps[0]
        try:
            require_server("Without --local, it")
            with get_client(sync_client=True) as client:
                pool = _deployed_pool(client, placement.pool)
                if needs_workers:
                    _require_worker(client, pool)
        except InputError as error:
            raise InputError(f"{key}.pool: {error}") from None
        _require_fit(pool, placement)


def require_pipeline_worker() -> None:
    require_server("--detach")
    with get_client(sync_client=True) as client:
        try:
            pool = client.read_deployment_by_name(PIPELINE).work_pool_name
        except ObjectNotFound:
            raise InputError(f"--detach needs {PIPELINE}. Run `rollyard deploy`.") from None
        _require_worker(client, client.read_work_pool(str(pool)))


def lack_of_worker(client: SyncPrefectClient, pool: WorkPool) -> str | None:
    if pool.is_paused:
        return f"The pool {pool.name} is paused. Resume it: prefect work-pool resume {pool.name}"
    online = WorkerFilter(status=WorkerFilterStatus(any_=[WorkerStatus.ONLINE]))
    if client.read_workers_for_work_pool(pool.name, online, limit=1):
        return None
    return f"The pool {pool.name} has no worker. Start one: prefect worker start --pool {pool.name}"


def _require_worker(client: SyncPrefectClient, pool: WorkPool) -> None:
    if lack := lack_of_worker(client, pool):
        raise InputError(lack)


def _deployed_pool(client: SyncPrefectClient, name: str) -> WorkPool:
    try:
        pool = client.read_work_pool(name)
    except ObjectNotFound:
        hint = suggest(name, (pool.name for pool in client.read_work_pools()))
        raise InputError(
            f"There is no work pool {name}. `rollyard deploy` makes pools. {hint}"
        ) from None
    try:
        client.read_deployment_by_name(step_deployment(name))
    except ObjectNotFound:
        raise InputError(
            f"The pool {name} has no deployment for steps. Run: rollyard deploy pools.{name}={{}}"
        ) from None
    return pool


def _require_fit(pool: WorkPool, placement: Placement) -> None:
    variables = pool.base_job_template.get("job_configuration", {}).get("env")
    if pool.type == "kubernetes" and "PREFECT_API_AUTH_STRING" not in str(variables):
        logger.warning(
            "%s has Prefect's own job template, which may copy its worker's password into every "
            "Job, and kills a deleted pod before it saves. Define it with `rollyard deploy`.",
            pool.name,
        )
    known = pool.base_job_template.get("variables", {}).get("properties", {})
    unknown = [name for name in job_variables(placement.resources) if name not in known]
    keys = ", ".join(f"{placement.steps[0]}.resources.{name}" for name in unknown)
    if unknown and pool.type in ("process", "mpi"):
        logger.warning("%s runs plain processes, so it ignores %s.", pool.name, keys)
    elif unknown:
        raise InputError(
            f"{keys}: the job template of the pool {pool.name} has no such variable. Remove the "
            "key, or define the pool with a `type` for `rollyard deploy`, which replaces it."
        )
