"""The AzureML pool: a real worker and SDK, against a stand-in that runs each job's nodes."""

import asyncio
import os
import shlex
import signal
import textwrap

import pytest
from prefect.exceptions import InfrastructureNotFound

from rollyard.infra.azureml.jobs import CommandJob
from rollyard.infra.azureml.worker import AzureMLWorker
from rollyard.infra.stores import open_store
from tests.support.azureml import SIGNATURE, WORKSPACE, Azure
from tests.support.pipelines import combine, finish, stored_run
from tests.support.pools import azureml_pool, open_pool
from tests.support.sites import Site, until

slow = pytest.mark.slow
TRAIN = ("agent.kind=toy", "train={pool: azureml, resources: {nodes: 2}}")


@pytest.fixture(scope="module")
def service(installation, tmp_path_factory):
    with azureml_pool(installation, tmp_path_factory.mktemp("azure")) as azure:
        yield azure


@pytest.fixture
def azure(service, site):
    yield service
    service.reset()
    sent = "".join(service.bodies)
    for secret in (*service.secrets.values(), "proxy-password", "database-password"):
        assert secret not in sent
        assert secret not in output_of_worker(site)
    assert SIGNATURE not in output_of_worker(site)


def output_of_worker(site):
    return (site.folder / "worker-azureml.log").read_text()


def submit(site, title, **variables):
    """A flow run that has nothing to do."""
    deployment = site.http.get("deployments/name/rollyard-step/azureml").json()["id"]
    body = {"name": title, "job_variables": variables}
    return site.post(f"deployments/{deployment}/create_flow_run", body)


def logs_of(site, flow_run):
    found = site.post("logs/filter", {"logs": {"flow_run_id": {"any_": [flow_run["id"]]}}})
    return "\n".join(log["message"] for log in found)


def first_job(azure, title):
    return until(lambda: azure.titled(title), "a job")[0]


def await_end(job):
    until(lambda: not job.thread.is_alive(), "the end of the job")
    until(lambda: not job.processes(), "the end of all that its nodes started")
    return job.status


@slow
def test_train_and_rollout_on_two_nodes_give_the_result_of_one_process(azure, site, toy):
    resources = "{pool: azureml, resources: {nodes: 2, image: 'registry.example/rl:2'}}"
    placed = ("agent.kind=toy", f"train={resources}", f"rollout={resources}")
    summary, errors = site.command("run", *site.corridor("cloud", *placed), "--json")
    site.assert_same(summary, toy)
    assert "[azureml] The corridor is 3 long." in errors

    [job] = azure.titled("cloud-train-rollout")
    assert await_end(job) == "Completed" and len(job.nodes) == 2
    assert any('"image": "registry.example/rl:2"' in body for body in azure.bodies)
    assert job.spec["identity"]["identityType"] == "Managed"
    assert job.spec["distribution"] == {"distributionType": "PyTorch", "processCountPerInstance": 1}
    flow_run = site.flow_runs("cloud")[-1]
    until(lambda: f"{job.name} is Completed." in logs_of(site, flow_run), "the last status")
    assert site.ending_of(flow_run)["type"] == "COMPLETED"
    for line in ("[0] The cluster at", "[1] Node 1 has joined"):
        assert output_of_worker(site).count(f"{job.name}{line}") == 1


def test_every_status_is_relayed_and_only_the_last_ones_end_a_flow_run(azure, site):
    passing = "NotStarted Starting Provisioning Preparing Queued Running Unknown Finalizing"
    scripts = {
        "Completed": passing.split(),
        "Canceled": ["Running", "CancelRequested"],
        **{last: ["Running"] for last in ("Failed", "NotResponding", "Paused", "Deleted")},
    }
    azure.scripts |= {last: [*before, last] for last, before in scripts.items()}
    for last, flow_run in {last: submit(site, last) for last in scripts}.items():
        state, job = site.ending_of(flow_run), first_job(azure, last)
        assert state["type"] == "CRASHED" and f"{job.name} is {last}." in state["message"]
        assert job.cancels == (last in ("NotResponding", "Paused"))
        lines = [f"{job.name} is {status}." for status in azure.scripts[last]]
        until(lambda r=flow_run, ls=lines: all(map(logs_of(site, r).count, ls)), "each status")


def test_a_preempted_job_leaves_the_queue_and_only_a_parent_is_scheduled_again(azure, site):
    azure.scripts |= {"preempted-step": ["Running"], "preempted-parent": ["Running"]}
    on_azure = {"name": "on-azure", "work_pool_name": "azureml", "entrypoint": "a.b"}
    flow = site.post("flows/", {"name": "any-parent"})
    deployment = site.post("deployments/", on_azure | {"flow_id": flow["id"]})
    step = submit(site, "preempted-step")
    parent = site.post(
        f"deployments/{deployment['id']}/create_flow_run", {"name": "preempted-parent"}
    )
    for flow_run in (step, parent):
        job = first_job(azure, flow_run["name"])
        site.post(f"flow_runs/{flow_run['id']}/set_state", {"state": {"type": "RUNNING"}})
        until(lambda r=flow_run: "is Running." in logs_of(site, r), "its start")
        job.script = ["Queued"]
        until(lambda j=job: j.status == "Canceled", "the cancel")
    state = site.ending_of(step)
    assert state["type"] == "CRASHED" and "was preempted" in state["message"]
    until(lambda: len(azure.titled("preempted-parent")) == 2, "the parent's second job")
    site.press_cancel(parent)
    assert site.ending_of(parent)["type"] == "CANCELLED"


@slow
def test_throttling_loses_no_job_and_a_cancel_reaches_one_in_the_queue(azure, site):
    azure.scripts["throttled"] = ["Queued"]
    azure.faults = {
        "PUT .*/jobs/.*": [429] * 5,
        "GET .*/jobs/.*": [429] * 15,  # more than the SDK sits out
        "POST .*/cancel": [429] * 15,
    }
    flow_run = submit(site, "throttled", grace_seconds=10**6)
    until(lambda: "is Queued." in logs_of(site, flow_run), "the queue")
    assert "Cannot follow the status" in logs_of(site, flow_run)
    site.press_cancel(flow_run)
    assert site.ending_of(flow_run)["type"] == "CANCELLED"
    assert [job.status for job in azure.titled("throttled")] == ["Canceled"]
    assert not any(azure.faults.values())


@slow
def test_a_job_that_the_workspace_refuses_is_not_retried(azure, site):
    state = site.ending_of(submit(site, "misplaced", compute="clutser"))
    assert state["name"] == "Refused" and "Unknown compute target clutser" in state["message"]

    azure.faults = {"PUT .*": [403]}
    _, errors = site.command("run", *site.corridor("barred", *TRAIN), status=2)
    assert "does not let the worker in" in errors and len(site.flow_runs("barred")) == 2


def test_a_node_that_cannot_read_a_secret_says_which(azure, site):
    state = site.ending_of(submit(site, "unlicensed", nodes=2, secrets={"LICENCE": "licence"}))
    assert state["name"] == "Refused" and "has no secret licence, for LICENCE" in state["message"]
    assert await_end(first_job(azure, "unlicensed")) == "Failed"


def test_a_node_whose_head_never_comes_gives_up(azure, site):
    azure.absent = {0}
    state = site.ending_of(submit(site, "headless", nodes=2, join_seconds=0.1))
    assert state["type"] == "CRASHED" and "Node 1 could not reach the head" in state["message"]
    assert "The nodes exited with [1]" in state["message"]


@slow
def test_a_node_that_never_joins_is_named(azure, site):
    azure.absent = {1}
    state = site.ending_of(submit(site, "short", nodes=3, join_seconds=45))
    assert state["type"] == "CRASHED"
    assert "Only 2 of 3 nodes joined in time (join_seconds). Missing: node 1." in state["message"]
    assert await_end(first_job(azure, "short")) == "Failed"


@slow
def test_the_command_has_all_nodes_a_token_and_its_inputs_and_its_failure_is_told(azure, site):
    azure.assets["maps:3"] = site.project / "maps"
    code = """
        import os, pathlib, subprocess, sys, ray
        from rollyard.core.ray_cluster import is_on_cluster, join_cluster
        assert is_on_cluster() and not os.listdir() and "MASTER_ADDR" not in os.environ
        stranger = subprocess.run(
            [sys.executable, "-c", "import ray; ray.init()"],
            env=os.environ | {"RAY_AUTH_TOKEN": "wrong"}, capture_output=True, text=True,
        )
        assert "AuthenticationError" in stranger.stderr, stranger.stderr
        join_cluster()

        @ray.remote
        def look():
            home = pathlib.Path.home()
            return home.name, int((home / "inputs/maps/short.txt").read_text())

        on = [{"ray.io/node-id": node["NodeID"]} for node in ray.nodes()]
        seen = ray.get([look.options(label_selector=one).remote() for one in on])
        ray.shutdown()
        sys.exit(f"Saw {sorted(seen)}")
    """
    command = shlex.join(["python", "-c", textwrap.dedent(code)])
    variables = {"inputs": {"maps": "azureml:maps:3"}, "image": "azureml:rl:7", "nodes": 2}
    flow_run = submit(site, "looking", command=command, **variables)
    message, job = site.ending_of(flow_run)["message"], first_job(azure, "looking")
    assert "is Failed. Its last line: Saw [('node-0', 3), ('node-1', 3)]" in message
    assert job.spec["environmentId"] == f"{WORKSPACE}/environments/rl/versions/7"
    assert job.spec["inputs"]["maps"]["mode"] == "ReadOnlyMount"
    until(lambda: "[1] Node 1 has joined" in logs_of(site, flow_run), "the nodes' last lines")
    await_end(job)


@slow
def test_a_job_that_azure_stops_saves_and_one_that_is_killed_is_replaced(azure, site, toy):
    parent = site.start("run", *site.corridor("evicted", *TRAIN, "train.checkpoint_seconds=1e4"))
    site.gate.order = "hold"
    job = first_job(azure, "evicted-train")
    pulses = open_store(f"{site.store}/evicted/pulses")
    until(lambda: any(b'"train"' in pulses.read(name) for name in pulses.names()), "training")
    assert not stored_run(site.store, "evicted").state.checkpoints
    job.cancel()
    assert await_end(job) == "Canceled" and job.nodes[1].returncode == 0
    state = stored_run(site.store, "evicted").state
    [saved] = state.checkpoints
    assert not state.rounds

    def replacement(state):
        attempt = state.jobs[0].attempt
        return attempt and attempt.id not in saved.path

    attempt = site.await_state("evicted", replacement, "the second job").jobs[0].attempt
    os.kill(attempt.pid, signal.SIGKILL)
    site.gate.order = "go"
    _, errors = finish(parent)
    assert "The flow run's process was ended by SIGKILL." in errors
    site.assert_same(site.command("show", "evicted", "--json")[0], toy)
    ends = [await_end(job) for job in azure.titled("evicted-train")]
    assert ends == ["Canceled", "Failed", "Completed"]


@slow
def test_a_cancelled_step_saves_and_frees_its_nodes_by_itself(azure, site):
    parent, _ = site.start_held("recalled", *TRAIN)
    flow_run, job = site.flow_runs("recalled")[-1], first_job(azure, "recalled-train")
    site.press_cancel(flow_run)
    assert "The run was cancelled." in finish(parent, 143)[1]
    await_end(job)
    assert site.ending_of(flow_run)["type"] == "CANCELLED" and not job.cancels


@slow
def test_a_flow_run_that_ignores_its_cancel_has_its_job_cancelled(azure, site):
    flow_run = submit(site, "deaf", command="sleep 1000", grace_seconds=1)
    job = first_job(azure, "deaf")
    until(lambda: f"{job.name}[0] The cluster" in output_of_worker(site), "the cluster")
    site.post(f"flow_runs/{flow_run['id']}/set_state", {"state": {"type": "RUNNING"}})
    site.press_cancel(flow_run)
    assert site.ending_of(flow_run)["type"] == "CANCELLED"
    assert await_end(job) == "Canceled"


@slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # hundreds, from the SDK's schemas
def test_prefect_can_have_a_job_cancelled_by_its_name(azure, monkeypatch):
    for name, value in azure.worker_variables.items():
        monkeypatch.setenv(name, value)
    azure.scripts["orphan"] = ["Queued"]
    settings = AzureMLWorker.job_configuration(**azure.pool, name="orphan")
    CommandJob("orphan", settings).submit()
    asyncio.run(AzureMLWorker("azureml").kill_infrastructure("orphan", settings))
    assert azure.jobs["orphan"].cancels == 1
    with pytest.raises(InfrastructureNotFound):
        asyncio.run(AzureMLWorker("azureml").kill_infrastructure("nobody", settings))


@slow
def test_an_environments_error_keeps_its_own_message(azure, site):
    parent, _ = site.start_held("sunk", *TRAIN)
    site.gate.order = "raise"
    assert "the floor gave way" in finish(parent, 1)[1]
    [job], flow_run = azure.titled("sunk-train"), site.flow_runs("sunk")[-1]
    status = await_end(job)
    until(lambda: f"{job.name} is {status}." in logs_of(site, flow_run), "the last status")
    assert "the floor gave way" in site.ending_of(flow_run)["message"]


@slow
def test_a_run_starts_from_a_snapshot_in_a_mounted_data_asset(tmp_path, monkeypatch):
    with Site(tmp_path, "127.0.0.1").running() as site, Azure(tmp_path).running() as azure:
        site.enter(monkeypatch)
        local = ("--store", tmp_path / "local", "--json")
        first, _ = site.command("run", *site.corridor("first", "agent.kind=toy"), *local)
        warm = site.corridor("warm", "agent.kind=toy", f"init_from={first['snapshot']}")
        expected, _ = site.command("run", *warm, *local)
        assert expected["weights_sha256"] != first["weights_sha256"]

        azure.assets["policy:1"] = first["snapshot"]
        site.settings = ["deployments=[pipeline, rollout]"]
        open_pool(site, azure, "rollyard", inputs={"policy": "policy:1"})
        overrides = combine([site.project / "corridor.yaml", "agent.kind=toy"])
        overrides["init_from"] = "~/inputs/policy"
        state = site.ending_of(site.submit("rollyard/pipeline", overrides=overrides, name="warm"))
        assert state["type"] == "COMPLETED", state["message"]
        site.assert_same(site.result_of(state), expected)

        played = site.submit("rollyard/rollout", ref="~/inputs/policy", trust=True, videos=0)
        assert site.result_of(site.ending_of(played))["mean_return"] == first["mean_return"]
