"""A run's Redis on Kubernetes. The run's Jobs own it, so Kubernetes removes it after the last."""

import itertools
import secrets
from http import HTTPStatus
from typing import Any

import kubernetes

LABEL = "rollyard-redis"
"""The label by which a Job asks for the Redis of this name. The Redis's objects have it too."""
RUN = "app.kubernetes.io/instance"
_PORT = 6379
_HAS_SECRET, _HAS_SERVICE = "rollyard-has-secret", "rollyard-has-service"


def provide(namespace: str, seconds: int) -> dict[str, str]:
    """Creates each Redis that a Job asks for, then waits up to `seconds` for a Job to change.

    Returns what Kubernetes has refused, by the run's label.
    """
    batch: Any = kubernetes.client.BatchV1Api()
    listed = batch.list_namespaced_job(namespace, label_selector=LABEL, _request_timeout=30)
    jobs, refusals = batch.api_client.sanitize_for_serialization(listed.items), {}
    for _, alike in itertools.groupby(sorted(jobs, key=_name), _name):
        if working := list(filter(_is_unfinished, alike)):
            try:
                _provide_for(namespace, working)
            except kubernetes.client.ApiException as error:
                refusals[working[0]["metadata"]["labels"][RUN]] = str(error.body)[:500]
    watch: Any = kubernetes.watch.Watch()  # type: ignore[no-untyped-call]
    for _ in watch.stream(
        batch.list_namespaced_job,
        namespace,
        label_selector=LABEL,
        resource_version=listed.metadata.resource_version,
        timeout_seconds=seconds,
        _request_timeout=30,
    ):
        watch.stop()
    return refusals


def _provide_for(namespace: str, jobs: list[dict[str, Any]]) -> None:
    apps: Any = kubernetes.client.AppsV1Api()
    core: Any = kubernetes.client.CoreV1Api()
    name, run = _name(jobs[0]), jobs[0]["metadata"]["labels"][RUN]
    labels = {LABEL: name, RUN: run, "app.kubernetes.io/component": "rollyard-redis"}
    named = {"name": name, "labels": labels}
    owners = {"ownerReferences": [_owner("batch/v1", "Job", job["metadata"]) for job in jobs]}
    pod = {"metadata": {"labels": labels}, "spec": _pod(name, jobs[0]["spec"]["template"]["spec"])}
    spec = {"selector": {"matchLabels": labels}, "template": pod}

    def patch(metadata: dict[str, Any]) -> Any:
        """A patch adds to the owners and the annotations that the Deployment has."""
        body = {"metadata": metadata}
        return apps.patch_namespaced_deployment(name, namespace, body, _request_timeout=30).metadata

    # A create that fails is still charged to a ResourceQuota, so nothing is created twice.
    try:
        made = patch(owners)
    except kubernetes.client.ApiException as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        _create(apps.create_namespaced_deployment, namespace, metadata=named | owners, spec=spec)
        made = patch(owners)
    owner = _owner("apps/v1", "Deployment", {"name": name, "uid": made.uid})
    metadata = named | {"ownerReferences": [owner]}
    # The reaper may not read Secrets, so the Deployment notes what has been created for it.
    created = made.annotations or {}
    if _HAS_SECRET not in created:
        password = secrets.token_hex(32)
        url = f"redis://:{password}@{name}.{namespace}.svc:{_PORT}"
        values = {"ROLLYARD_REDIS_PASSWORD": password, "ROLLYARD_REDIS_URL": url}
        _create(core.create_namespaced_secret, namespace, metadata=metadata, stringData=values)
        patch({"annotations": {_HAS_SECRET: "true"}})
    if _HAS_SERVICE not in created:
        service = {"selector": labels, "ports": [{"port": _PORT}]}
        _create(core.create_namespaced_service, namespace, metadata=metadata, spec=service)
        patch({"annotations": {_HAS_SERVICE: "true"}})


def _create(method: Any, namespace: str, **body: Any) -> None:
    try:
        method(namespace, body, _request_timeout=30)
    except kubernetes.client.ApiException as error:
        if error.status != HTTPStatus.CONFLICT:  # another reaper was first, or a reply was lost
            raise


def _pod(name: str, like: dict[str, Any]) -> dict[str, Any]:
    """A pod with the Job's image and security settings, but not its secrets, volumes or GPUs."""
    # A quota on a limit refuses pods without that limit.
    limits = _kept(like["containers"][0].get("resources", {}).get("limits", {}), "cpu", "memory")
    limits |= {"cpu": "1"} if "cpu" in limits else {}
    container = {
        **_kept(like["containers"][0], "image", "imagePullPolicy", "securityContext"),
        "name": "redis",
        "args": ["redis-server", "--save", "", "--requirepass", "$(ROLLYARD_REDIS_PASSWORD)"],
        "envFrom": [{"secretRef": {"name": name}}],
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": limits},
        "readinessProbe": {"tcpSocket": {"port": _PORT}, "periodSeconds": 1},
    }
    return {
        **_kept(like, "securityContext", "imagePullSecrets", "serviceAccountName"),
        **_kept(like, "nodeSelector", "tolerations"),
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
    }


def _name(job: dict[str, Any]) -> str:
    return str(job["metadata"]["labels"][LABEL])


def _is_unfinished(job: dict[str, Any]) -> bool:
    conditions = {one["type"] for one in job["status"].get("conditions", [])}
    return not (conditions & {"Complete", "Failed"} or "deletionTimestamp" in job["metadata"])


def _owner(version: str, kind: str, metadata: dict[str, Any]) -> dict[str, Any]:
    return {"apiVersion": version, "kind": kind, **_kept(metadata, "name", "uid")}


def _kept(source: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: source[key] for key in keys if key in source}
