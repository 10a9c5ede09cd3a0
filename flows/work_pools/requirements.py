"""What a run requires of its work pools, and the job variables that ask for it."""

import logging
import re
from typing import Any

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import WorkerFilter, WorkerFilterStatus
from prefect.client.schemas.objects import WorkerStatus, WorkPool
from prefect.exceptions import ObjectNotFound

from rollyard.core.errors import InputError, suggest
from rollyard.flows.server import has_own_server, naming_outages
from rollyard.infra.flow_run_states import STEP_FLOW
from rollyard.tasks.config.placement import Placement, Resources
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.pool_checks import bundle_for
from rollyard.tasks.planning.run_plan import RunPlan
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)
PIPELINE = "rollyard/pipeline"
_TRY_AGAIN = "Run the same command again."
_ACTORS_TTL = 15  # seconds: enough for Prefect's worker to read why a pod has died


def step_deployment(pool: str) -> str:
    return f"{STEP_FLOW}/{pool}"


def job_variables(resources: Resources) -> dict[str, Any]:
    """Returns resources as job variables. A pool's template takes them under their own names."""
    started_by_the_job = {"ranks", "env_runners", "learners"}
    return resources.model_dump(mode="json", exclude_defaults=True, exclude=started_by_the_job)


def actor_variables(client: SyncPrefectClient, run: Run) -> dict[str, dict[str, Any]]:
    """Returns, by pool, the variables for the Kubernetes Jobs of a trainer and its actors.

    The Jobs are labelled with the run and removed soon, and ask for a Redis if they need one.
    """
    config, actors = run.config, run.config.train.actors
    assert actors.pool
    names = {actors.pool, config.train.pool or actors.pool}
    clusters = [pool.name for pool in map(client.read_work_pool, names) if _provides_redis(pool)]
    label = re.sub(r"[^A-Za-z0-9_.-]", "-", run.name)[:63].strip("_.-") or "run"
    variables: dict[str, Any] = {"run": label, "finished_job_ttl": _ACTORS_TTL}
    if not actors.redis and config.train.pool and len(clusters) == len(names):
        name = f"rollyard-redis-{run.stored_manifest.sha256[:12]}"
        variables |= {"redis": name, "redis_variables": {"secretRef": {"name": name}}}
    return dict.fromkeys(clusters, variables)


def require_pools(plan: RunPlan) -> None:
    """Raises InputError unless the plan's pools can take jobs. Running jobs need no workers."""
    state = None if plan.env_check else plan.run.state
    require_ready(plan.placements, needs_workers=not (state and state.is_live and state.jobs))
    if plan.placements:
        require_redis_in_reach(plan.config)


def ready_bundle(plan: RunPlan) -> bytes | None:
    """Checks the plan's pools, and packs what its jobs need of the working directory."""
    if not plan.placements:
        return None
    require_pools(plan)
    return bundle_for(plan.config, plan.code, plan.store)


@naming_outages(_TRY_AGAIN)
def require_redis_in_reach(config: RunConfig) -> None:
    """Raises InputError if actors might not reach the trainer's Redis by its host's name."""
    actors = config.train.actors
    if actors.redis or not (actors.count and actors.pool):
        return
    with get_client(sync_client=True) as client:
        pools = [client.read_work_pool(name) for name in (actors.pool, config.train.pool) if name]
    if all(pool.type != "kubernetes" for pool in pools):
        return
    places = {(pool.type, _variables(pool).get("namespace", {}).get("default")) for pool in pools}
    if len(pools) < 2 or len(places) > 1:
        raise InputError(
            "train.actors.redis is required unless the trainer and its actors are all on "
            "Kubernetes, in one namespace, or none of them is."
        )
    if pool := next((pool for pool in pools if not _provides_redis(pool)), None):
        raise InputError(
            f"train.actors.redis is required, as the job template of {pool.name} cannot ask for a "
            "Redis. Or define the pool with a `type` for `rollyard deploy`, which replaces it."
        )


def require_server(what: str) -> None:
    if not has_own_server():
        raise InputError(
            f"{what} needs a Prefect server. Set PREFECT_API_URL; `rollyard up` starts one."
        )


@naming_outages(_TRY_AGAIN)
def require_ready(placements: list[Placement], needs_workers: bool = True) -> None:
    for placement in (placement for placement in placements if not placement.actor):
        try:
            require_server("Without --local, it")
            with get_client(sync_client=True) as client:
                pool = _deployed_pool(client, placement.pool)
                if needs_workers:
                    _require_worker(client, pool)
        except InputError as error:
            raise InputError(f"{placement.key}.pool: {error}") from None
        _require_fit(pool, placement)


@naming_outages(_TRY_AGAIN)
def require_pipeline_worker() -> None:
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


def _variables(pool: WorkPool) -> dict[str, Any]:
    known: dict[str, Any] = pool.base_job_template.get("variables", {}).get("properties", {})
    return known


def _provides_redis(pool: WorkPool) -> bool:
    return pool.type == "kubernetes" and "redis" in _variables(pool)


def _require_worker(client: SyncPrefectClient, pool: WorkPool) -> None:
    if lack := lack_of_worker(client, pool):
        raise InputError(lack)


def _deployed_pool(client: SyncPrefectClient, name: str) -> WorkPool:
    try:
        pool = client.read_work_pool(name)
    except ObjectNotFound:
        hint = suggest(name, (pool.name for pool in client.read_work_pools()))
        raise InputError(
            f"There is no work pool {name}. To make it: rollyard deploy pools.{name}.type=TYPE. "
            + hint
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
    unknown = [name for name in job_variables(placement.resources) if name not in _variables(pool)]
    keys = ", ".join(f"{placement.key}.resources.{name}" for name in unknown)
    if unknown and pool.type in ("process", "mpi"):
        logger.warning("%s runs plain processes, so it reserves nothing for %s.", pool.name, keys)
    elif unknown:
        raise InputError(
            f"{keys}: the job template of the pool {pool.name} has no such variable. Remove the "
            "key, or define the pool with a `type` for `rollyard deploy`, which replaces it."
        )
