"""The job template and the reaper in a namespace with a quota. No pod has to start."""

import json
import socket
import subprocess
import uuid

import pytest
from prefect.utilities.templating import apply_values

from tests.support import clusters
from tests.support.pipelines import ROOT
from tests.support.sites import until

kubernetes = pytest.importorskip("kubernetes")
COUNTS = ("count/deployments.apps", "count/secrets", "count/services")
RESOURCES = {"cpus": 0.5, "memory": "1Gi"}


@pytest.fixture
def core(monkeypatch):
    if not clusters.IMAGE:
        pytest.skip("There is no test cluster. `make test-cluster` starts one.")
    monkeypatch.setattr(kubernetes.client.Configuration, "_default", None)
    kubernetes.config.load_kube_config()
    return kubernetes.client.CoreV1Api()


@pytest.fixture
def namespace(core):
    name = f"rollyard-test-{uuid.uuid4().hex[:6]}"
    core.create_namespace({"metadata": {"name": name}})
    core.create_namespaced_service_account(name, {"metadata": {"name": "rollyard-job"}})
    hard = dict.fromkeys(COUNTS, "5") | {"limits.cpu": "8", "limits.memory": "8Gi"}
    quota = {"metadata": {"name": "team"}, "spec": {"hard": hard}}
    core.create_namespaced_resource_quota(name, quota)
    until(lambda: len(used(core, name)) == len(hard), "the quota")
    yield name
    core.delete_namespace(name)


def used(core, namespace):
    return core.read_namespaced_resource_quota("team", namespace).status.used or {}


def job_manifest(namespace, **variables):
    template = json.loads((ROOT / "infra/kubernetes/pool.json").read_text())
    known = template["variables"]["properties"]
    assert variables.keys() <= known.keys()
    values = {key: own["default"] for key, own in known.items() if "default" in own}
    values |= {"namespace": namespace, "image": clusters.IMAGE, **variables}
    job = apply_values(template["job_configuration"]["job_manifest"], values)
    job["spec"]["template"]["spec"]["containers"][0]["args"] = ["true"]
    return job


def create(namespace, manifest, *options):
    """Sends a manifest as it is, like Prefect's worker. The Python client would refuse it."""
    command = ["kubectl", "create", "-n", namespace, "-f", "-", "-o", "json", "--validate=false"]
    done = subprocess.run(
        [*command, *options], input=json.dumps(manifest), capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def admitted(namespace, template):
    pod = template | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "any"}}
    return create(namespace, pod, "--dry-run=server")["spec"]


def test_a_pod_can_have_a_cpu_limit_a_pull_secret_and_no_fs_group(namespace):
    def pod(**variables):
        job = job_manifest(namespace, **RESOURCES, **variables)
        return admitted(namespace, job["spec"]["template"])

    with pytest.raises(RuntimeError, match=r"must specify limits\.cpu"):
        pod()
    spec = pod(cpu_limit=2, image_pull_secrets=[{"name": "registry"}])
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert "fsGroup" not in spec["securityContext"]
    assert pod(cpu_limit=2, fs_group=7)["securityContext"]["fsGroup"] == 7


def test_a_redis_is_charged_to_the_quota_once_and_its_pod_is_admitted(core, namespace):
    from rollyard.infra.redis import on_kubernetes

    job = job_manifest(namespace, **RESOURCES, cpu_limit=2, run="run", redis="its-redis")
    job["spec"]["suspend"] = True
    create(namespace, job)
    for _ in range(3):
        assert on_kubernetes.provide(namespace, 1) == {}
    assert [used(core, namespace)[count] for count in COUNTS] == ["1", "1", "1"]
    redis = kubernetes.client.AppsV1Api().read_namespaced_deployment("its-redis", namespace)
    pod = core.api_client.sanitize_for_serialization(redis.spec.template)
    assert admitted(namespace, pod)["containers"][0]["resources"]["limits"]["cpu"] == "1"


def test_the_reaper_outlasts_a_server_that_is_gone(monkeypatch, caplog):
    from rollyard.infra import reaper

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        gone = kubernetes.client.Configuration(f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setattr(kubernetes.client.Configuration, "_default", gone)
        monkeypatch.setattr(reaper, "_ROUND_SECONDS", 0)
        reaper.Reaper("any", None).do_round()
    assert caplog.text.count("Trying again after MaxRetryError") == 2
