"""`rollyard deploy`: brings a server to the desired state, and writes only what differs."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import WorkPoolCreate, WorkPoolUpdate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from pydantic_core import to_jsonable_python

from rollyard.core import secret_detection
from rollyard.core.errors import InputError, RollyardError
from rollyard.flows import server
from rollyard.flows.deployments.parameters import DEPLOYED_CODE, parse_keys
from rollyard.flows.results import RollyardStore, block_name
from rollyard.flows.server_setup.desired_state import DesiredState, Pool, dead_runs
from rollyard.flows.work_pools import requirements
from rollyard.infra.stores import Store
from rollyard.tasks.dependencies import bundles
from rollyard.tasks.records.commits import digest, sha256

logger = logging.getLogger(__name__)
Outcome = Literal["created", "updated", "unchanged"]
_EXAMPLE = "cartpole"


class Change(NamedTuple):
    kind: str
    name: str
    outcome: Outcome


def deploy(desired: DesiredState, store_is_named: bool = True) -> list[Change]:
    requirements.require_server("Deploying")
    server.require_answer()
    try:
        with get_client(sync_client=True) as client:
            wanted = list(_wanted_deployments(client, desired))
            if not store_is_named:
                _require_same_store([found for *_, found in wanted if found], desired.store)
            desired.store.probe()
            used = {spec["work_pool_name"] for _, spec, _ in wanted}
            pools = [pool for pool in desired.pools if pool.name in used]
            changes = [Change("pool", pool.name, _pool(client, pool)) for pool in pools]
            changes.append(_results(client, desired.results))
            if desired.bundle:
                changes.append(_code(desired.store, desired.bundle))
            for flow, spec, found in wanted:
                outcome = _deployment(client, flow, spec, found, desired.unset[spec["entrypoint"]])
                changes.append(Change("deployment", f"{flow}/{spec['name']}", outcome))
            return [*changes, _automation(client)]
    except httpx.HTTPError as error:
        refusal = error.response.text if isinstance(error, httpx.HTTPStatusError) else repr(error)
        raise RollyardError(f"Prefect's server did not take it all: {refusal[:500]}") from None


def _wanted_deployments(
    client: SyncPrefectClient, desired: DesiredState
) -> Iterator[tuple[str, dict[str, Any], DeploymentResponse | None]]:
    """Yields those that are asked for, or exist on a pool, each with its deployed version."""
    for flow, spec in desired.deployments:
        name = f"{flow}/{spec['name']}"
        try:
            found = client.read_deployment_by_name(name)
        except ObjectNotFound:
            found = None
        if name in desired.asked_for or (found and found.work_pool_name):
            yield flow, spec, found


def _pool(client: SyncPrefectClient, pool: Pool) -> Outcome:
    try:
        found = client.read_work_pool(pool.name)
    except ObjectNotFound:
        if pool.type is None:
            raise InputError(
                f"pools.{pool.name}.type is required: there is no such pool yet."
            ) from None
        client.create_work_pool(
            WorkPoolCreate(name=pool.name, type=pool.type, base_job_template=pool.template)
        )
        return "created"
    if not pool.is_defined or (found.type, found.base_job_template) == (pool.type, pool.template):
        return "unchanged"
    if found.type != pool.type:
        raise InputError(
            f"pools.{pool.name}.type: it exists as a {found.type} pool, and Prefect cannot change "
            f"that. Choose another name, or run: prefect work-pool delete {pool.name}"
        )
    client.update_work_pool(pool.name, WorkPoolUpdate(base_job_template=pool.template))
    return "updated"


def _results(client: SyncPrefectClient, folder: Store) -> Change:
    try:
        client.read_block_document_by_name(block_name(folder), RollyardStore.get_block_type_slug())
    except ObjectNotFound:
        RollyardStore.saved(folder)
        return Change("result storage", folder.uri, "created")
    return Change("result storage", folder.uri, "unchanged")


def _code(store: Store, bundle: bytes) -> Change:
    name = f"{sha256(bundle)[:12]}, {len(bundles.names(bundle)):,} files"
    if (store / DEPLOYED_CODE).read(f"{sha256(bundle)}.zip") == bundle:
        return Change("code", name, "unchanged")
    bundles.save(bundle, store, DEPLOYED_CODE)
    return Change("code", name, "created")


def _deployment(
    client: SyncPrefectClient,
    flow: str,
    spec: dict[str, Any],
    found: DeploymentResponse | None,
    unset: set[str],
) -> Outcome:
    """Deploys `spec`. Its checksum is the version, so edits in the UI last until it changes."""
    if found:
        spec = _keeping_deployed(unset, found, spec)
    # The UI's switch for a schedule leaves the version as it is, and so is compared apart.
    timing = [schedule.schedule for schedule in spec["schedules"]]
    version = digest(to_jsonable_python(spec | {"schedules": timing}))[:12]
    if found and (found.version, found.work_pool_name) == (version, spec["work_pool_name"]):
        active = {(schedule.slug, schedule.active) for schedule in found.schedules}
        if all((schedule.slug, schedule.active) in active for schedule in spec["schedules"]):
            return "unchanged"
    client.create_deployment(client.create_flow_from_name(flow), version=version, **spec)
    if found:
        _delete_unasked_firings(client, found)
    return "updated" if found else "created"


def _keeping_deployed(
    unset: set[str], found: DeploymentResponse, spec: dict[str, Any]
) -> dict[str, Any]:
    if found.parameters.get("store") != spec["parameters"].get("store"):
        unset = unset - {"code"}  # which lies in that store
    parameters = spec["parameters"] | {k: v for k, v in found.parameters.items() if k in unset}
    form = spec["parameter_openapi_schema"]
    files = (found.parameter_openapi_schema or {}).get("properties", {}).get("config")
    if files and "code" in unset:  # the list is of that code's files
        form = form | {"properties": form["properties"] | {"config": files}}
    if _holds_a_password(parameters):
        logger.warning(
            "The deployed %s.config holds a password or token, so its runs will be refused. "
            "Deploy it again with ${env:NAME} in that place.",
            spec["name"],
        )
    if not _keeps_active_setting(found, parameters):
        unset = unset - {"active"}
    deployed = {schedule.slug: schedule for schedule in found.schedules}
    kept = []
    for wanted in spec["schedules"]:
        old = deployed.get(wanted.slug)
        if old and "active" in unset:
            wanted = wanted.model_copy(update={"active": old.active})
        if old and isinstance(old.schedule, CronSchedule):
            timing = wanted.schedule.model_copy(update=old.schedule.model_dump(include=unset))
            wanted = wanted.model_copy(update={"schedule": timing})
        kept.append(wanted)
    return spec | {"parameters": parameters, "parameter_openapi_schema": form, "schedules": kept}


def _holds_a_password(parameters: dict[str, Any]) -> bool:
    with contextlib.suppress(InputError):  # its runs say what is wrong with the text
        keys = parse_keys(parameters.get("overrides", ""), "overrides")
        parameters = parameters | {"overrides": keys}
    return any(secret_detection.secret_settings(parameters))


def _keeps_active_setting(found: DeploymentResponse, parameters: Mapping[str, Any]) -> bool:
    """Whether a deploy that does not give `active` leaves the schedule on or off as it is.

    A schedule is off until it is told what to train, or is switched on.
    """
    if _was_on_by_default(found):
        return False
    return _is_configured(found.parameters) or not _is_configured(parameters)


def _delete_unasked_firings(client: SyncPrefectClient, found: DeploymentResponse) -> None:
    """Prefect deletes a changed schedule's future firings, but would still run the late ones."""
    if _was_on_by_default(found):
        only = {"deployment_id": {"any_": [found.id]}, "state": {"type": {"any_": ["SCHEDULED"]}}}
        for run in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(only)):
            if run.auto_scheduled:
                client.delete_flow_run(run.id)


def _is_configured(parameters: Mapping[str, Any]) -> bool:
    if "model" in parameters:
        return bool(parameters["model"])
    return bool(parameters.get("overrides")) or parameters.get("preset", _EXAMPLE) != _EXAMPLE


def _was_on_by_default(found: DeploymentResponse) -> bool:
    """Releases that switched the nightly example on unasked deployed it without `overrides`."""
    given = found.parameters
    return found.name == "nightly" and given.get("preset") == _EXAMPLE and "overrides" not in given


def _require_same_store(deployed: list[DeploymentResponse], store: Store) -> None:
    used = next(
        (found.parameters["store"] for found in deployed if "store" in found.parameters), None
    )
    if used not in (None, store.uri):
        raise InputError(
            f"The deployments use the store {used}, and no store is named "
            "here. Name that one with --store, or another to move them."
        )


def _automation(client: SyncPrefectClient) -> Change:
    wanted = dead_runs()
    found = next(iter(client.read_automations_by_name(wanted.name)), None)
    if found is None:
        client.create_automation(wanted)
        return Change("automation", wanted.name, "created")
    if (found.trigger, found.actions) == (wanted.trigger, wanted.actions):
        return Change("automation", wanted.name, "unchanged")
    client.update_automation(found.id, wanted)
    return Change("automation", wanted.name, "updated")
