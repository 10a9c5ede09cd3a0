"""Steps in real pods, started by a worker that runs from Rollyard's own manifests."""

import json

import pytest

from rollyard.infra.stores import open_store
from tests.support.pipelines import finish, stored_run
from tests.support.sites import PASSWORD, until

slow = pytest.mark.slow
IN_A_POD = "train.pool=kubernetes"


def test_a_deleted_pod_saves_and_is_replaced_and_no_credential_shows(site, cluster, ppo):
    resources = {
        "cpus": 0.25,
        "memory": "3 GiB",
        "node_selector": {"kubernetes.io/os": "linux"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
    }
    placed = (IN_A_POD, f"train.resources={json.dumps(resources)}", "evaluate.pool=process")
    parent, state = site.start_held("pod", *placed)
    [pod] = [p for p in cluster.job_pods() if p.metadata.name == state.jobs[0].attempt.host]
    cluster.delete_pod(pod.metadata.name)
    site.await_state("pod", lambda now: now.jobs[0].id != state.jobs[0].id, "a second job")
    site.gate.order = "go"
    summary, errors = finish(parent)
    site.assert_same(summary, ppo)
    assert "is replaced. Stopped by SIGTERM." in errors and "[kubernetes] Resuming from" in errors
    cluster.assert_nothing_runs()
    site.assert_nothing_runs("pod")

    spec = pod.spec
    assert spec.containers[0].resources.requests == {"cpu": "250m", "memory": "3Gi"}
    assert spec.containers[0].resources.limits == {"memory": "3Gi"}
    assert spec.node_selector == resources["node_selector"] and spec.tolerations[0].key == "spot"
    assert spec.security_context.run_as_non_root and spec.service_account_name == "rollyard-job"

    folder = open_store(site.store)
    seen = [
        cluster.kubectl("get", "jobs,pods,deployments,configmaps", "--output", "json"),
        cluster.kubectl("logs", "deployment/rollyard-worker"),
        *(cluster.kubectl("logs", pod.metadata.name, check=False) for pod in cluster.job_pods()),
        *(str(site.post(f"{kind}/filter")) for kind in ("flow_runs", "deployments", "work_pools")),
        str(site.post("logs/filter", {"sort": "TIMESTAMP_DESC"})),
        *(str(folder.read(file.key)) for file in folder.files() if file.key.startswith("pod/")),
        errors,
    ]
    for secret in (PASSWORD.partition(":")[2], site.credentials["AWS_SECRET_ACCESS_KEY"]):
        assert not [text for text in seen if secret in text]


@slow
@pytest.mark.parametrize(
    ("resources", "cause"),
    [
        ("{image: localhost/missing:none}", "Image pull failed"),
        ("{gpus: 64}", "Insufficient nvidia.com/gpu"),
        ("{node_selector: {disk: punched-cards}}", "didn't match Pod's node affinity/selector"),
    ],
    ids=["image", "gpus", "selector"],
)
def test_a_pod_that_cannot_start_ends_the_run_with_the_cause(
    site, cluster, resources, cause, request
):
    placed = (IN_A_POD, f"train.resources={resources}", "jobs.start_seconds=30")
    _, errors = site.command("run", *site.corridor(request.node.callspec.id, *placed), status=1)
    last = errors.partition("Error: ")[2]
    assert "did not start within 30 s" in last and cause in last
    cluster.assert_nothing_runs()


@slow
def test_a_volume_that_cannot_be_mounted_is_named(site, cluster):
    volumes = "[{name: maps, configMap: {name: no-such-maps}}]"
    mounts = "[{name: maps, mountPath: /maps}]"
    try:
        site.deploy(f"pools.kubernetes.variables={{volumes: {volumes}, volume_mounts: {mounts}}}")
        arguments = site.corridor("volume", IN_A_POD, "jobs.start_seconds=30")
        _, errors = site.command("check", *arguments, status=2)
    finally:
        site.deploy()
    assert 'configmap "no-such-maps" not found' in errors.partition("Error: ")[2]
    cluster.assert_nothing_runs()


@slow
def test_running_out_of_memory_is_retried_and_then_named(site, cluster):
    placed = (IN_A_POD, "train.resources.memory=300Mi", "jobs.retries=1")
    _, errors = site.command("run", *site.corridor("memory", *placed), status=1)
    last = errors.partition("Error: ")[2]
    assert "was lost 2 times in a row" in last and "OOMKilled" in last
    cluster.assert_nothing_runs()


@slow
def test_a_cancel_stops_a_pod_and_a_late_one_cannot_revive_the_run(site, cluster):
    late = "evaluate={pool: kubernetes, resources: {node_selector: {late: arrival}}}"
    parent, state = site.start_held("late", IN_A_POD, late)
    until(lambda: any(pod.status.phase == "Pending" for pod in cluster.job_pods()), "the late pod")
    parent.kill()  # and this cancel knows of no server, so nobody removes the pending pod
    site.command("cancel", "late", "--json", PREFECT_API_URL="")
    saved = stored_run(site.store, "late").state
    assert saved.status == "cancelled" and saved.jobs[0].attempt.ending == "The run was cancelled."
    assert saved.checkpoints != state.checkpoints

    cluster.kubectl("label", "nodes", "--all", "late=arrival")
    try:
        [flow_run] = site.flow_runs("late-evaluate")
        assert site.ending_of(flow_run)["message"] == "The run was cancelled."
    finally:
        cluster.kubectl("label", "nodes", "--all", "late-")
    cluster.assert_nothing_runs()
    assert stored_run(site.store, "late").state == saved


@slow
def test_a_directory_store_is_refused_until_its_claim_is_mounted(site, cluster, ppo):
    store = site.folder / "volume"
    store.mkdir()
    store.chmod(0o777)
    placed = [f"{step}.pool=kubernetes" for step in ("prefill", "train")]
    arguments = [*site.corridor("mounted", *placed), "--store", store, "--json"]
    for command in ("check", "run"):
        assert "cannot be seen from this pool" in site.command(command, *arguments, status=2)[1]

    with cluster.mounting(store):
        site.assert_same(site.command("run", *arguments, umask=0)[0], ppo)


@slow
def test_a_detached_parent_in_a_deleted_pod_starts_again(site, cluster, ppo):
    [pipeline] = [d for d in site.post("deployments/filter") if d["name"] == "pipeline"]
    site.http.patch(f"deployments/{pipeline['id']}", json={"work_pool_name": "kubernetes"})
    try:
        site.gate.order = "hold"
        site.command("run", *site.corridor("parent-pod"), "--detach")
        state = site.await_state("parent-pod", lambda state: state.checkpoints, "a checkpoint")
        cluster.delete_pod(state.attempt.host)
        site.await_state("parent-pod", lambda now: now.attempt.id != state.attempt.id, "a new pod")
        site.gate.order = "go"
        site.await_state("parent-pod", lambda now: now.status == "completed", "the end")
        site.assert_same(site.command("show", "parent-pod", "--json")[0], ppo)
        cluster.assert_nothing_runs()
        assert [run["state_type"] for run in site.flow_runs("parent-pod")] == ["COMPLETED"]
    finally:
        site.deploy()
