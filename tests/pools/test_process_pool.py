"""Steps on process pools, with a real server, workers and S3."""

import json
import os
import signal
from importlib.metadata import distribution

import pytest

from rollyard.infra.stores import open_store
from tests.support.pipelines import finish, stored_run
from tests.support.sites import is_alive, until

STEPS = ("prefill", "train", "evaluate", "snapshot", "rollout")
APART = ("agent.kind=toy", "train.pool=process", "evaluate.pool=second")
slow = pytest.mark.slow


def trainer(state):
    return state.jobs[0].attempt


@slow
def test_five_steps_on_one_pool_are_one_job_that_reports_to_the_terminal(site, ppo):
    placed = [f"{step}.pool=process" for step in STEPS]
    summary, errors = site.command("run", *site.corridor("whole", *placed), "--json")
    site.assert_same(summary, ppo)
    assert errors.count("[process] Step 1,800: return") == 1
    assert "[process] The corridor is 3 long." in errors and "train 3,000/3,000" in errors

    parent, child = site.flow_runs("whole")
    assert [run["state_type"] for run in (parent, child)] == ["COMPLETED"] * 2

    def graph_of(flow_run):
        return dict(site.http.get(f"flow_runs/{flow_run['id']}/graph-v2").json()["nodes"])

    assert [node["id"] for node in graph_of(parent).values()] == [child["id"]]
    nodes = until(lambda: len(graph := graph_of(child)) == 17 and graph, "all task runs")
    chain = sorted(nodes.values(), key=lambda node: node["start_time"])
    labels = [node["label"].partition("-")[0] for node in chain]
    assert labels == ["prefill", *["train", "evaluate", "snapshot"] * 5, "rollout"]
    assert [node["parents"] for node in chain[1:]] == [[{"id": node["id"]}] for node in chain[:-1]]
    only = {"flow_runs": {"id": {"any_": [parent["id"]]}}}
    artifacts = {a["type"]: a["data"] for a in site.post("artifacts/filter", only)}
    assert artifacts.keys() == {"progress", "image", "markdown"} and artifacts["progress"] == 100
    site.assert_nothing_runs("whole")


@slow
def test_a_step_reads_its_input_from_prefects_result_storage_in_s3(site, toy):
    site.http.patch("work_pools/second", json={"concurrency_limit": 0}).raise_for_status()
    try:
        parent = site.start("run", *site.corridor("relay", *APART))
        state = site.await_state("relay", lambda s: s.rounds and s.rounds[0].result, "a result")
        results, key = open_store(f"{site.store}/relay/results"), state.rounds[0].result
        record = json.loads(results.read(key))
        assert json.loads(record["result"])["uri"].endswith(state.rounds[0].checkpoint.path)

        def task_run():
            tasks = site.post("task_runs/filter", {"sort": "EXPECTED_START_TIME_DESC"})
            return next((t for t in tasks if key in json.dumps(t["state"])), None)

        stored = until(task_run, "the task run")["state"]["data"]
        block = site.http.get(f"block_documents/{stored['storage_block_id']}").json()
        assert (block["data"], stored["storage_key"]) == ({"uri": results.uri}, key)

        forged = {"uri": f"{site.store}/relay/checkpoints/forged", "sha256": "0"}
        results.write(key, json.dumps(record | {"result": json.dumps(forged)}).encode())
    finally:
        site.http.patch("work_pools/second", json={"concurrency_limit": None})
    _, errors = finish(parent, 1)
    assert f"The evaluate job on second failed: {forged['uri']}/manifest.json" in errors
    site.assert_nothing_runs("relay")
    site.assert_same(site.command("run", "--name", "relay", "--local", "--json")[0], toy)


@slow
def test_a_killed_job_is_replaced_and_a_killed_parent_attaches_again(site, toy):
    parent, state = site.start_held("killed", *APART)
    os.kill(trainer(state).pid, signal.SIGKILL)

    def trains_again(now):
        return (
            trainer(now) not in (None, trainer(state))
            and trainer(now).id in now.checkpoints[-1].path
        )

    before = site.await_state("killed", trains_again, "the second job's checkpoint")
    parent.kill()
    assert "was lost, and is replaced" in parent.communicate()[1]

    parent = site.start("run", *site.corridor("killed", *APART), "--json")
    site.await_state("killed", lambda now: now.attempt != before.attempt, "the second parent")
    site.gate.order = "go"
    summary, errors = finish(parent)
    site.assert_same(summary, toy)
    assert "The train job on process is under way" in errors
    assert trainer(stored_run(site.store, "killed").state).id == trainer(before).id
    assert len([run for run in site.flow_runs("killed") if run["name"] == "killed-train"]) == 2
    site.assert_nothing_runs("killed")


@slow
def test_a_cancel_of_a_killed_parent_spares_the_run_that_has_taken_over(site, toy):
    placed = ("agent.kind=toy", "train.pool=process", "jobs.retries=0")
    killed, before = site.start_held("stale", *placed)
    killed.kill()
    stale, job = site.flow_runs("stale")
    parent = site.start("run", *site.corridor("stale", *placed), "--json")
    site.await_state("stale", lambda now: now.attempt != before.attempt, "the second parent")
    # The button asks for Cancelling, which the server turns into this after five minutes.
    site.post(f"flow_runs/{stale['id']}/set_state", {"state": {"type": "CANCELLED"}})
    until(lambda: site.flow_runs("stale")[1]["state_type"] != "RUNNING", "the server to pass it on")
    site.ending_of(job)
    site.gate.order = "go"
    site.assert_same(finish(parent)[0], toy)
    site.assert_nothing_runs("stale")


@pytest.mark.parametrize(
    "how",
    ["command", *(pytest.param(how, marks=slow) for how in ("parent", "child", "SIGINT"))],
)
def test_a_cancel_stops_every_job_after_a_checkpoint(site, toy, how):
    name = f"cancel-{how}"
    site.gate.order = "hold"
    parent = site.start(
        "run", *site.corridor(name, *APART, "train.checkpoint_seconds=999"), "--json"
    )
    state = site.await_state(name, lambda s: s.latest and len(s.attempts) == 3, "both jobs")
    pulses = open_store(f"{site.store}/{name}/pulses")
    until(lambda: b'"train"' in (pulses.read(f"{trainer(state).id}.json") or b""), "training")
    assert state.checkpoints == []

    if how == "command":
        cancelled, errors = site.command("cancel", name, "--json")
        assert cancelled["status"] == "cancelled" and cancelled["steps"] > 4 and not errors
    elif how == "SIGINT":
        parent.send_signal(signal.SIGINT)
    else:
        names = {"parent": name, "child": f"{name}-train"}
        site.press_cancel(next(run for run in site.flow_runs(name) if run["name"] == names[how]))
    summary, _ = finish(parent, 130 if how == "SIGINT" else 143)
    assert summary["status"] == ("interrupted" if how == "SIGINT" else "cancelled")
    assert summary["steps"] > 4
    site.assert_nothing_runs(name)
    assert not any(is_alive(attempt.pid) for attempt in state.attempts)
    if how != "SIGINT":
        assert [run["state_type"] for run in site.flow_runs(name)] == ["CANCELLED"] * 3

    site.gate.order = "go"
    site.assert_same(site.command("run", "--name", name, "--local", "--json")[0], toy)


@slow
def test_a_detached_run_needs_neither_the_command_nor_its_folder(site, toy):
    site.gate.order = "hold"
    arguments = site.corridor("away", "agent.kind=toy", "evaluate.pool=second")
    assert site.command("run", *arguments, "--detach", "--json")[0]["status"] == "running"
    moved = site.project.rename(site.folder / "closed")
    try:
        site.gate.order = "go"
        ending = site.ending_of(site.flow_runs("away")[0])
    finally:
        moved.rename(site.project)
    assert ending["type"] == "COMPLETED"
    site.assert_same(site.result_of(ending), toy)


def test_a_pool_without_a_worker_is_refused_before_anything_is_stored(site):
    site.post("work_pools/", {"name": "idle", "type": "process"})
    site.deploy("pools.idle={}")
    _, errors = site.command("run", *site.corridor("idle", "train.pool=idle"), status=2)
    assert "train.pool: The pool idle has no worker." in errors
    assert "idle" not in open_store(site.store).names()


@slow
def test_an_environments_error_is_not_retried_and_ends_the_other_jobs(site):
    parent, _ = site.start_held("floor", *APART)
    site.gate.order = "raise"
    _, errors = finish(parent, 1)
    assert "The train job on process failed" in errors and "the floor gave way" in errors
    assert len(site.flow_runs("floor")) == 3
    site.assert_nothing_runs("floor")


@slow
def test_a_job_that_is_killed_with_its_worker_is_replaced(site, toy):
    parent, state = site.start_held("both", *APART, "jobs.silence_seconds=15")
    site.stop_worker("process")
    until(lambda: not is_alive(trainer(state).pid), "the job's death")
    site.gate.order = "go"
    site.start_worker("process")
    summary, errors = finish(parent)
    site.assert_same(summary, toy)
    assert "no sign of life" in errors and "Resuming from step" in errors
    # Nothing is left that could confirm the dead job's cancel.
    assert {run["state_type"] for run in site.flow_runs("both")} <= {
        "COMPLETED",
        "CANCELLING",
        "CRASHED",
    }


@slow
def test_a_worker_that_goes_before_it_takes_the_job_is_named_at_the_deadline(site):
    site.deploy("pools.leaving.type=process")
    site.post(
        "work_pools/leaving/workers/heartbeat", {"name": "gone", "heartbeat_interval_seconds": 9}
    )
    arguments = site.corridor(
        "left", "agent.kind=toy", "train.pool=leaving", "jobs.start_seconds=50"
    )
    _, errors = site.command("run", *arguments, status=1)
    assert "did not start within 50 s" in errors and "The pool leaving has no worker" in errors
    assert [run["state_type"] for run in site.flow_runs("left")] == ["FAILED", "CANCELLED"]


@slow
def test_check_tries_the_store_from_each_pool(site):
    checked, _ = site.command("check", *site.corridor("checked", *APART), "--json")
    assert [job["pool"] for job in checked["jobs"]] == ["process", "second"]

    site.deploy("pools.stranger.type=process")
    site.start_worker("stranger", AWS_SECRET_ACCESS_KEY="not-the-secret")
    site.await_workers("stranger")
    for command in ("check", "run"):
        arguments = site.corridor("checked", "agent.kind=toy", "train.pool=stranger")
        _, errors = site.command(command, *arguments, status=2)
        assert "on stranger failed" in errors and "SignatureDoesNotMatch" in errors
    site.stop_worker("stranger")
    assert not [name for name in open_store(site.store).names() if name.startswith("_probe")]


@slow
def test_check_and_run_ask_the_pool_for_its_gpu(site):
    arguments = site.corridor("no-gpu", "train={pool: process, resources: {gpus: 1}}")
    for command in ("check", "run"):
        error = " ".join(site.command(command, *arguments, status=2)[1].split())
        assert "train.resources.gpus asks for a GPU, but NVIDIA's driver shows none" in error
        assert ("a probe job on process failed" in error) == (command == "check")
    assert stored_run(site.store, "no-gpu").state.checkpoints == []


@slow
def test_a_pool_with_another_release_does_no_work(site, tmp_path):
    other = tmp_path / "rollyard-9.9.dist-info"
    other.mkdir()
    (other / "METADATA").write_text("Metadata-Version: 2.1\nName: rollyard\nVersion: 9.9\n")
    (other / "entry_points.txt").write_text(distribution("rollyard").read_text("entry_points.txt"))
    arguments = site.corridor("newer", "train.pool=process")
    _, errors = site.command("run", *arguments, status=2, PYTHONPATH=tmp_path)
    assert "but the run was started with 9.9+" in errors
    assert stored_run(site.store, "newer").state.checkpoints == []
