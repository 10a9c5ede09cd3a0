"""Tracking, against one real `mlflow server`. Each test has an experiment of its own."""

import math
import os
import shutil
import signal
import sys
from pathlib import Path

import onnx
import psutil
import pytest
import yaml

import rollyard
from rollyard.core.errors import EnvError
from rollyard.infra.stores import open_store
from rollyard.tasks.groups import lifecycle
from rollyard.tasks.groups.group_plan import plan_group
from rollyard.tasks.groups.request import requested
from rollyard.tasks.records import metrics
from rollyard.tasks.tracking.messages import Destination, Request
from tests.support import servers
from tests.support.pipelines import (
    PPO,
    ROOT,
    SEARCH,
    TOY,
    command,
    finish,
    flip_a_bit,
    start,
    stored_run,
)
from tests.support.sites import is_alive, until
from tests.support.tracking import Experiment, stored_points

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("tracking")]
SUPPORT = "tests.support.tracking"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = servers.mlflow(tmp_path_factory.mktemp("mlflow")).start()
    yield server
    server.stop()


@pytest.fixture
def mlflow(server, request):
    if server.process.poll() is not None:
        server.start()
    experiment = Experiment(server, request.node.name)
    with experiment.http:
        yield experiment


@pytest.fixture
def send(mlflow, store):
    """What a sender's process does for a run, in this one. Each call goes on from the last."""
    from rollyard.tasks.tracking.sender_process import Answerer

    answerer = Answerer(lambda seconds: None)

    def send(name, is_final=True):
        uri = stored_run(store, name).folder.uri
        return answerer.answer(
            Request(Destination(mlflow.url, mlflow.name), name, uri, None, is_final)
        )

    return send


def test_mlflow_ends_with_the_stores_points_after_an_outage_and_a_kill(
    server, mlflow, store, tmp_path, run, meter, unbroken, caplog
):
    keys, uri = [f"env.id={SUPPORT}:HeldWalk", *mlflow.keys], store / "walk"
    (holds := tmp_path / "holds").mkdir()
    for step in ("500", "900"):
        (holds / step).touch()
    process = start("run", *TOY, *keys, "--name", "walk", "--store", store, HOLD_FOLDER=holds)
    until(lambda: list(uri.glob("snapshots/*/manifest.json")), "the first round")
    until(lambda: mlflow.points("walk") == stored_points(uri), "the curves, while it trains")
    first = mlflow.runs()["walk"]
    assert first["status"] == "RUNNING"

    server.stop()
    (holds / "500").unlink()
    until(lambda: len(list(uri.glob("snapshots/*/manifest.json"))) == 2, "the second round")
    children = psutil.Process(process.pid).children()
    [sender] = [child for child in children if "tracking.sender" in " ".join(child.cmdline())]
    process.kill()
    finish(process, -signal.SIGKILL)
    until(lambda: not is_alive(sender.pid), "the sender to die with its parent")

    def start_once_it_is_missed():
        until(lambda: "Connection refused" in caplog.text, "a warning")
        server.start()

    meter.hooks[300] = start_once_it_is_missed
    summary = run(*keys, name="walk")
    assert summary.weights_sha256 == unbroken.weights_sha256
    assert mlflow.points("walk") == stored_points(uri)
    [last] = mlflow.runs().values()
    assert (last["run_id"], last["status"]) == (first["run_id"], "FINISHED")
    assert last["metrics"]["rollout/return"] == summary.mean_return
    assert (last["params"]["agent.kind"], last["params"]["env.count"]) == ("toy", "4")
    assert last["tags"]["rollyard.config.steps"] == "1300"
    assert b"<title>" in mlflow.file("walk", "report.html")
    assert (
        yaml.safe_load(mlflow.file("walk", "config.yaml")) == stored_run(store, "walk").state.config
    )
    assert caplog.text.count("Connection refused") == 1


def test_a_run_ends_without_a_silent_server_and_the_command_sends_the_rest(
    server, mlflow, store, run, caplog
):
    run(name="walk")  # a completed run is sent too, once it is given the keys
    server.send_signal(signal.SIGSTOP)
    try:
        summary = run(*mlflow.keys, name="walk")
    finally:
        server.send_signal(signal.SIGCONT)
    assert summary.status == "completed"
    assert f"does not answer. To send what is missing: rollyard track walk --store {store}" in (
        caplog.text
    )
    [sent] = command("track", "walk", "--store", store, "--json")[0]["runs"]
    assert mlflow.points("walk") == stored_points(summary.uri)
    assert sent["mlflow_run"] == mlflow.runs()["walk"]["run_id"]
    assert sent["points"] == len(stored_points(summary.uri)) + len(summary.metrics)
    assert sent["files"] == ["config.yaml", "report.html"]


def test_an_upload_is_a_wait_for_the_server_with_time_for_its_size(mlflow):
    from rollyard.tasks.tracking.mlflow_server import MlflowServer

    notes = []
    server = MlflowServer(Destination(mlflow.url, mlflow.name), notes.append)
    server.upload(server.create("walk", 0, {}), "model.onnx", bytes(300_000))
    assert notes[-4:] == [0, None, 3, None]
    assert len(mlflow.file("walk", "model.onnx")) == 300_000


def test_the_members_of_a_group_nest_under_one_run_which_ends_with_them(
    mlflow, store, shared_server
):
    keys = [*TOY, *mlflow.keys, "steps=500", "sweep.concurrency=2"]
    result, _ = command("run", *keys, "--seeds=0,1", "--name=pair", "--store", store, "--json")
    runs = mlflow.runs()
    assert {name: run["status"] for name, run in runs.items()} == dict.fromkeys(
        ["pair", "pair-s0", "pair-s1"], "FINISHED"
    )
    for member in result["runs"]:
        assert runs[member["run"]]["tags"]["mlflow.parentRunId"] == runs["pair"]["run_id"]
        assert mlflow.points(member["run"]) == stored_points(member["uri"])
    assert b"pair-s1" in mlflow.file("pair", "report.html")


def test_a_group_runs_until_no_member_will_start(mlflow, store, send):
    from rollyard.flows.groups.flow import enqueue

    opened = open_store(store)
    plan = plan_group(requested(TOY, "trio", opened, "0-2"), opened, "trio", False, False, True)
    enqueue(plan, {"": None}, "owner")
    for name, error, status in [
        ("trio-s0", EnvError("It broke."), "RUNNING"),
        ("trio-s1", rollyard.Interrupted(signal.SIGINT), "KILLED"),  # so the third will not start
    ]:
        lifecycle.abandon(stored_run(store, name), "owner", error)
        send(name)
        assert mlflow.runs()["trio"]["status"] == status
    failed = mlflow.runs()["trio-s0"]
    assert (failed["status"], failed["tags"]["rollyard.error"]) == ("FAILED", "It broke.")


@pytest.mark.slow
def test_a_search_runs_until_its_last_seed_although_trials_pause_and_diverge(
    mlflow, store, shared_server
):
    keys = [*SEARCH, *mlflow.keys, "search={seeds: 1, concurrency: 1}"]
    process, seen = start("tune", *keys, "--name=s", "--store", store, "--json"), []

    def has_ended():
        runs = mlflow.runs()
        seen.append((runs.get("s", {}).get("status"), len(runs)))
        return process.poll() is not None

    until(has_ended, "the search to end", seconds=900)
    search, runs = finish(process)[0], mlflow.runs()
    assert any(trial["failure"] for trial in search["trials"])
    assert len(runs) == 1 + len(search["trials"]) + 2 and runs["s"]["status"] == "FINISHED"
    assert {status for status, count in seen if count < len(runs)} == {None, "RUNNING"}
    page = mlflow.file("s", "report.html").decode()
    assert "did best" in page and "2 runs · 2 recipes" in page
    [last] = [trial["run"] for trial in search["trials"] if len(trial["scores"]) == 3]
    assert mlflow.points(last) == stored_points(store / last)


def test_runs_of_earlier_formats_are_sent_with_their_onnx_files(mlflow, store):
    shutil.copytree(ROOT / "tests/fixtures/format-4", store)
    shutil.copytree(next((ROOT / "tests/fixtures/format-1").iterdir()), store / "oldest")
    sent = rollyard.track("oldest", "group", mlflow=mlflow.url, experiment=mlflow.name, store=store)
    runs = mlflow.runs()
    assert [one.run for one in sent] == ["oldest", "group-s1"]
    assert runs["group-s1"]["tags"]["mlflow.parentRunId"] == runs["group"]["run_id"]
    for one in sent:
        assert mlflow.points(one.run) == stored_points(store / one.run)
    assert sent[0].files == ["config.yaml", "report.html", "model.onnx"]
    assert onnx.load_from_string(mlflow.file("oldest", "model.onnx")).producer_name == "rollyard"


def test_rows_that_are_redone_after_a_kill_or_an_extension_are_sent_once(mlflow, store, run, send):
    keys = [f"train.hooks={SUPPORT}:Clock", "stall_seconds=500"]
    arguments = ["run", *TOY, *keys, "--name", "walk", "--store", store]
    for fault in ("tfevents.000000000400_evaluation@1", "tfevents.000000000400_hooks@1"):
        command(*arguments, fault=f"SIGKILL@{fault}", status=-signal.SIGKILL)
        send("walk")
        assert mlflow.runs()["walk"]["status"] == "KILLED"
    assert "evaluation/return" in mlflow.runs()["walk"]["metrics"]
    run(*keys, name="walk")
    send("walk")
    assert "rollyard.config.stall_seconds" in mlflow.runs()["walk"]["tags"]
    run(keys[0], "steps=1700", name="walk")
    assert send("walk").warnings == []
    assert mlflow.points("walk") == stored_points(store / "walk")
    [only] = mlflow.runs().values()
    assert only["tags"]["rollyard.config.steps"] == "1700"
    assert "rollyard.config.stall_seconds" not in only["tags"]
    assert send("walk", is_final=False) is None
    assert (send("walk").tracked.points, send("walk").tracked.files) == (0, [])


def test_rows_that_the_store_has_withdrawn_start_a_new_mlflow_run(mlflow, store, run, send):
    run(name="walk")
    first = send("walk").tracked.mlflow_run
    flip_a_bit(max((store / "walk").glob("checkpoints/*/weights.safetensors")))
    run(name="walk")
    assert "new MLflow run" in send("walk").warnings[0]
    assert mlflow.points("walk") == stored_points(store / "walk")
    runs = mlflow.runs()
    assert (
        runs["walk (replaced)"]["run_id"] == first and "rollout/return" in runs["walk"]["metrics"]
    )


def test_a_damaged_file_and_a_users_own_metric_replace_nothing(mlflow, store, run, send):
    run(name="walk")
    first = send("walk").tracked.mlflow_run
    mlflow.post("runs/log-metric", run_id=first, key="mine/score", value=1, timestamp=1, step=1)
    file = min((store / "walk/metrics").iterdir())
    os.utime(file, (0, 0))
    assert send("walk").warnings == []
    file.write_text("{")
    assert "is damaged" in send("walk").warnings[0]
    assert list(mlflow.runs()) == ["walk"]


def test_a_run_that_mlflow_has_lost_is_sent_again(mlflow, store, run, send):
    run(name="walk")
    mlflow.post("runs/delete", run_id=send("walk").tracked.mlflow_run)
    send("walk")
    assert mlflow.points("walk") == stored_points(store / "walk")


def test_two_senders_that_start_at_once_agree_on_one_run(mlflow, unbroken, store, monkeypatch):
    from rollyard.tasks.tracking.mirror import Mirror
    from rollyard.tasks.tracking.mlflow_server import MlflowServer

    ours, theirs = (MlflowServer(Destination(mlflow.url, mlflow.name), print) for _ in range(2))
    folder, create, rivals = open_store(store / "walk"), ours.create, []

    def create_late(*arguments):
        rivals.append(Mirror(theirs, folder, unbroken.updated))
        return create(*arguments)

    monkeypatch.setattr(ours, "create", create_late)
    assert Mirror(ours, folder, unbroken.updated).run.id == rivals[0].run.id
    folder.delete("mlflow")  # as after a kill before the id was recorded
    mirror = Mirror(theirs, folder, unbroken.updated)
    mirror.show_status("paused", unbroken.updated, {})
    [only] = mlflow.runs().values()
    assert (only["run_id"], only["status"]) == (rivals[0].run.id, "KILLED")
    assert only["tags"]["rollyard.status"] == "paused"


def test_odd_keys_and_values_fit_mlflows_limits_and_secrets_are_masked(mlflow, store, run, send):
    kwargs = {f"x[{number}]": "é" * 7000 for number in range(40)}
    summary = run({"env": {"kwargs": kwargs}}, "steps=200", name="walk")
    stored = stored_run(store, "walk")
    config = stored.state.config | {"env": stored.state.config["env"] | {"kwargs": kwargs.copy()}}
    config["env"]["kwargs"]["url"] = "postgres://ann:hunter2@db/shop"  # as before format 5
    stored.update(lambda state: state.resume(config, state.code, state.inputs))
    odd = {"nan": math.nan, "inf": math.inf, "a[0]": 1, "../b": 2, "/": 3, "c" * 300: 4}
    rows = [metrics.row(step, hooks=odd) for step in range(200)]
    metrics.publish(stored.folder, 199, rows)
    send("walk")
    sent = mlflow.runs()["walk"]
    assert len(mlflow.points("walk")) == len(stored_points(summary.uri))
    assert (sent["metrics"]["hooks/nan"], sent["metrics"]["hooks/inf"]) == (
        "NaN",
        sys.float_info.max,
    )
    assert sum(text == "é" * 6000 for text in sent["params"].values()) == 40
    assert sent["params"]["env.kwargs.url"] == "postgres://ann:***@db/shop"
    files = [mlflow.file("walk", name) for name in ("config.yaml", "report.html")]
    assert "hunter2" not in f"{sent}{files}"


@pytest.mark.slow
def test_a_run_on_s3_sends_its_onnx_file_and_an_interruption_shows(mlflow, bucket, meter):
    meter.hooks[600] = lambda: os.kill(os.getpid(), signal.SIGTERM)
    meter.hooks[500] = lambda: until(lambda: mlflow.points("walk"), "the first points") and None
    with pytest.raises(rollyard.Interrupted):
        rollyard.run(*PPO, *mlflow.keys, name="walk", store=bucket)
    assert mlflow.runs()["walk"]["tags"]["rollyard.status"] == "interrupted"
    summary = rollyard.run(*PPO, *mlflow.keys, name="walk", store=bucket)
    assert mlflow.points("walk") == stored_points(summary.uri)
    [metadata] = onnx.load_from_string(mlflow.file("walk", "model.onnx")).metadata_props
    assert f'"step": {int(Path(summary.snapshot).name[:12])}' in metadata.value
