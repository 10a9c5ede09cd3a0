"""A pool's job template, from its worker type and the user's settings."""

import json
from importlib import resources
from typing import Any

from prefect.workers.base import BaseWorker

from rollyard.core.errors import InputError, suggest
from rollyard.infra.stores import Store
from rollyard.tasks.config.site import PoolConfig


def job_template(name: str, pool: PoolConfig, store: Store) -> dict[str, Any]:
    template = _bare_template(name, str(pool.type))
    known = template["variables"]["properties"]
    defaults: dict[str, Any] = {**pool.variables, **({"env": pool.env} if pool.env else {})}
    if pool.claim or pool.nfs:
        if "volumes" not in known or store.uri.startswith("s3://"):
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
