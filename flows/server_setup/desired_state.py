"""All that a server should hold: pools, deployments, and the automation for dead runs.

It is prefect.yaml, filled in from a site's config.
"""

import copy
import json
from dataclasses import dataclass
from datetime import timedelta
from importlib import resources
from typing import Any

import yaml
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.objects import StateType
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.events.schemas.events import ResourceSpecification
from prefect.flows import Flow, load_flow_from_entrypoint
from prefect.utilities.callables import parameter_schema
from prefect.workers.base import BaseWorker
from pydantic import ValidationError

from rollyard.core.errors import InputError, suggest
from rollyard.flows.deployments.parameters import config_files
from rollyard.flows.results import block_name
from rollyard.flows.server import HEARTBEAT
from rollyard.infra.flow_run_states import STEP_FLOW
from rollyard.infra.stores import Store
from rollyard.tasks.config.loading import combine, validate
from rollyard.tasks.config.passwords import refuse_passwords
from rollyard.tasks.config.site import PoolConfig, RetrainConfig, ScheduleConfig, SiteConfig
from rollyard.tasks.config.yaml_parser import dump_yaml
from rollyard.tasks.dependencies import bundles
from rollyard.tasks.records.commits import sha256

_STANDARD_POOLS = {"rollyard": "process", "process": "process", "kubernetes": "kubernetes"}


@dataclass(frozen=True)
class Pool:
    name: str
    type: str | None
    template: dict[str, Any]
    is_defined: bool
    """Whether the config defines the pool. If not, an existing one is left as it is."""


@dataclass(frozen=True)
class DesiredState:
    store: Store
    results: Store
    bundle: bytes | None
    pools: list[Pool]
    deployments: list[tuple[str, dict[str, Any]]]
    """Each with its flow's name, as arguments for Prefect's `create_deployment`."""
    asked_for: set[str]
    """The full names of those to create. The others are only updated, if they exist."""
    unset: dict[str, set[str]]
    """By entry point: the parameters and schedule fields that only have their defaults, so that
    deployed ones stay."""


def desired_state(site: SiteConfig, store: Store, is_local: bool = False) -> DesiredState:
    """Builds the state without a server, and raises InputError for any fault in the config.

    A local server has no limits, so it also gets all deployments for the UI, and a process pool.
    """
    try:
        bundle = bundles.pack(store) if site.code else None
    except InputError as error:
        raise InputError(f"{error} To send no code at all, add code=false.") from None
    configs = config_files(bundle) if bundle else []
    if bundle and not configs and not any(name.endswith(".py") for name in bundles.names(bundle)):
        is_needed = site.nightly.config or site.retrain.config  # which may name a data file
        bundle = bundle if is_needed else None
    shared = {"store": store.uri, "code": sha256(bundle) if bundle else ""}
    results = store / "_results"

    listed = yaml.safe_load((resources.files("rollyard.flows") / "prefect.yaml").read_bytes())
    entries = [copy.deepcopy(entry) for entry in listed["deployments"]]
    steps = [entry for entry in entries if entry["name"] == entry["work_pool"]["name"]]
    for name in sorted(site.pools.keys() - {entry["name"] for entry in steps}):
        pool = {**steps[0]["work_pool"], "name": name}
        entries.append({**steps[0], "name": name, "work_pool": pool})
    schedules: dict[str, ScheduleConfig] = {"nightly": site.nightly, "retrain": site.retrain}
    step_pools = {*site.pools, *(["process"] if is_local else [])}
    deployments, asked_for, unset = [], set(), {}
    for entry in entries:
        schedule = schedules[entry["name"]] if "schedules" in entry else None
        flow, spec = _deployment(entry, shared, results, schedule)
        _offer_configs(spec["parameter_openapi_schema"]["properties"], configs)
        deployments.append((flow, spec))
        has_keys = schedule is not None and bool(schedule.model_fields_set)
        is_wanted = is_local or has_keys or entry["name"] in site.deployments
        if entry["name"] in step_pools if flow == STEP_FLOW else is_wanted:
            asked_for.add(f"{flow}/{entry['name']}")
        keys = _unset_keys(schedule) if schedule else set()
        unset[entry["entrypoint"]] = keys if bundle or not site.code else keys | {"code"}
    pools = [_pool(name, site.pools.get(name), store) for name in _STANDARD_POOLS | site.pools]
    return DesiredState(store, results, bundle, pools, deployments, asked_for, unset)


def _offer_configs(fields: dict[str, Any], configs: list[str]) -> None:
    """Puts a form's `config` beside its `preset`, as a list of the deployed files."""
    if "config" in fields:
        for field in fields.values():
            field["position"] += field["position"] > 0
        fields["config"]["position"] = 1
        if configs:
            fields["config"] |= {"enum": ["", *configs], "x-enum-varnames": ["none", *configs]}


def _unset_keys(schedule: ScheduleConfig) -> set[str]:
    keys = {key for key, value in schedule if value in (None, "")}
    return keys if schedule.config else keys | {"preset", "overrides"}


def _pool(name: str, given: PoolConfig | None, store: Store) -> Pool:
    pool = given if given and given.type else PoolConfig(type=_STANDARD_POOLS.get(name))
    template = _job_template(name, pool, store) if pool.type else {}
    return Pool(name, pool.type, template, is_defined=pool is given)


def _deployment(
    entry: dict[str, Any], shared: dict[str, Any], results: Store, given: ScheduleConfig | None
) -> tuple[str, dict[str, Any]]:
    flow: Flow[..., Any] = load_flow_from_entrypoint(entry["entrypoint"])
    schema = parameter_schema(flow).model_dump_for_openapi()
    parameters = {key: value for key, value in shared.items() if key in schema["properties"]}
    parameters |= entry.get("parameters", {})
    variables = copy.deepcopy(entry["work_pool"]["job_variables"])
    if flow.persist_result:
        storage = f"rollyard-store/{block_name(results)}"
        variables["env"]["PREFECT_RESULTS_DEFAULT_STORAGE_BLOCK"] = storage
    if given and given.config:
        parameters |= {"preset": "none", "overrides": _config(entry["name"], given)}
    if isinstance(given, RetrainConfig):
        parameters |= given.model_dump(include={"model", "seconds"}, exclude_none=True)
        if given.gate:
            parameters["gate"] = dump_yaml(given.gate.model_dump(exclude_none=True))
    schedules = [_schedule(standard, given) for standard in entry["schedules"]] if given else []
    return flow.name, {
        "name": entry["name"],
        "entrypoint": entry["entrypoint"],
        "description": (flow.description or "").partition("\n")[0],
        "work_pool_name": entry["work_pool"]["name"],
        "job_variables": variables,
        "parameters": parameters,
        "parameter_openapi_schema": schema,
        "schedules": schedules,
        "pull_steps": [],
    }


def _config(name: str, schedule: ScheduleConfig) -> str:
    try:
        given = combine(schedule.config or [])
        validate(given)
        refuse_passwords(given)
    except InputError as error:
        raise InputError(f"{name}.config: {error}") from None
    return dump_yaml(given)


def _schedule(standard: dict[str, Any], given: ScheduleConfig) -> DeploymentScheduleCreate:
    slug = standard["slug"]
    cron, zone = given.cron or standard["cron"], given.timezone or standard["timezone"]
    try:
        schedule = CronSchedule(cron=cron, timezone=zone)
    except ValidationError:
        raise InputError(
            f"{slug}.cron: {cron!r} is not a cron line, such as '0 2 * * *'."
        ) from None
    active = bool(given.config) if given.active is None else given.active
    return DeploymentScheduleCreate(schedule=schedule, slug=slug, active=active)


def _job_template(name: str, pool: PoolConfig, store: Store) -> dict[str, Any]:
    template = _bare_template(name, str(pool.type))
    known = template["variables"]["properties"]
    defaults: dict[str, Any] = {**pool.variables, **({"env": pool.env} if pool.env else {})}
    if pool.claim or pool.nfs:
        if "volumes" not in known or not store.is_directory:
            raise InputError(
                f"pools.{name}: claim and nfs are for a directory store on a Kubernetes pool."
            )
        server, _, path = (pool.nfs or "").partition(":/")
        nfs = {"nfs": {"server": server, "path": f"/{path}"}}
        source = nfs if pool.nfs else {"persistentVolumeClaim": {"claimName": pool.claim}}
        for key, entry in {"volumes": source, "volume_mounts": {"mountPath": store.uri}}.items():
            defaults[key] = [*defaults.get(key, []), {"name": "store", **entry}]
    for key, value in defaults.items():
        if key not in known:
            raise InputError(f"pools.{name}.variables.{key}: unknown key. {suggest(key, known)}")
        known[key]["default"] = value
    return template


def _bare_template(name: str, kind: str) -> dict[str, Any]:
    if kind == "kubernetes":  # Prefect's own would put the worker's credentials into every Job
        file = resources.files("rollyard.infra") / "kubernetes" / "pool.json"
        template: dict[str, Any] = json.loads(file.read_bytes())
        return template
    worker = BaseWorker.get_worker_class_from_type(kind)
    if worker is None:
        kinds = {"kubernetes", *BaseWorker.get_all_available_worker_types()}
        raise InputError(f"pools.{name}.type: unknown type {kind}. {suggest(kind, sorted(kinds))}")
    return worker.get_default_base_job_template()


def dead_runs() -> AutomationCore:
    """Returns the automation that marks dead runs, which Prefect would show as Running for ever.

    It covers only Rollyard's flows: other flows' heartbeats may be too slow for its window.
    """
    seconds = 4 * HEARTBEAT
    flow_runs = {"prefect.resource.id": "prefect.flow-run.*"}
    ours = {"prefect.resource.role": "flow", "prefect.resource.name": ["rollyard", STEP_FLOW]}
    return AutomationCore(
        name="Rollyard: mark dead runs as crashed",
        trigger=EventTrigger(
            match=ResourceSpecification.model_validate(flow_runs),
            match_related=ResourceSpecification.model_validate(ours),
            after={"prefect.flow-run.heartbeat"},
            expect={"prefect.flow-run.*"},
            for_each={"prefect.resource.id"},
            posture=Posture.Proactive,
            threshold=1,
            within=timedelta(seconds=seconds),
        ),
        actions=[
            ChangeFlowRunState(
                state=StateType.CRASHED,
                message=f"No heartbeat for {seconds} s. A retry, or its command, resumes it.",
                name="Crashed",
                force=False,
            )
        ],
    )
