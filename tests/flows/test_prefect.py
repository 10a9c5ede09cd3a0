"""A run as a real Prefect server sees it."""

import base64
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import httpx
import pytest
from prefect import flow, get_client, states
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import Abort
from prefect.settings import PREFECT_API_URL, temporary_settings

from rollyard import RollyardError
from rollyard.core.errors import Cancelled
from rollyard.flows.deployments.parent import current_flow_run
from rollyard.flows.errors_and_cancellation import reraising_errors, rescheduled_by_a_signal
from rollyard.flows.pipeline import pipeline
from rollyard.flows.results import RollyardStore, block_name
from rollyard.flows.server import connection
from rollyard.infra.stores import open_store
from tests.support import servers
from tests.support.pipelines import ENVS, TOY, command
from tests.support.scored_runs import seeds

COMPARE = """
from rollyard.flows.artifacts import show_report
from rollyard.infra.stores import open_store
from rollyard.tasks.runs.lookup import RunIndex
from prefect import flow

@flow(flow_run_name="compared")
def compare():
    assert show_report(open_store(), "both", RunIndex(open_store()).all(), {"lost": "[a](b)"})

compare()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = servers.prefect(tmp_path_factory.mktemp("prefect")).start()
    yield server
    server.stop()


def query(server, kind, flow_run, enough=bool):
    """The server records task runs and logs a moment after it hears of them."""
    only = {"flow_runs": {"id": {"any_": [flow_run]}}}
    if kind == "logs":
        only = {"logs": {"flow_run_id": {"any_": [flow_run]}}}
    for _ in range(600):
        found = httpx.post(f"{server.url}/api/{kind}/filter", json=only).raise_for_status().json()
        if enough(found):
            return found
        time.sleep(0.1)
    pytest.fail(f"The server has only these {kind}: {found}")


def flow_run_named(server, name):
    only = {"flow_runs": {"name": {"any_": [name]}}}
    [found] = httpx.post(f"{server.url}/api/flow_runs/filter", json=only).json()
    return found


def test_a_run_shows_its_tasks_log_and_artifacts(server, bucket):
    summary, _ = command(
        *("run", *TOY, "env.metrics=[absent]", "--name", "seen", "--store", bucket, "--json"),
        PREFECT_API_URL=f"{server.url}/api",
    )
    flow_run = flow_run_named(server, "seen")
    assert flow_run["state_type"] == "COMPLETED"

    def all_done(tasks):
        return [task["state_type"] for task in tasks] == ["COMPLETED"] * 14

    tasks = sorted(
        query(server, "task_runs", flow_run["id"], all_done), key=lambda t: t["start_time"]
    )
    names = [task["name"].partition("-")[0] for task in tasks]
    assert names == ["prefill", *["train", "evaluate", "snapshot"] * 4, "rollout"]
    for earlier, later in zip(tasks, tasks[1:], strict=False):  # noqa: RUF007
        [[parent]] = later["task_inputs"].values()
        assert parent["id"] == earlier["id"]

    results = open_store(summary["uri"]) / "results"
    stored = json.loads(results.read(tasks[-1]["state"]["data"]["storage_key"]))
    assert stored["metadata"]["serializer"]["type"] == "json"
    assert json.loads(stored["result"])["uri"] == summary["rollout"]

    artifacts = {a["type"]: a["data"] for a in query(server, "artifacts", flow_run["id"])}
    assert artifacts["progress"] == 100
    assert {"field": "snapshot", "value": summary["snapshot"]} in json.loads(artifacts["table"])
    assert "absent not reported (in 0 of 4 episodes)" in artifacts["table"]
    report = f"{summary['uri']}/report.html"
    assert {"field": "report", "value": report} in json.loads(artifacts["table"])
    chart = ElementTree.fromstring(base64.b64decode(artifacts["image"].partition(",")[2]))
    assert len(chart.findall(".//{*}polyline")[-1].get("points").split()) == 4
    query(server, "logs", flow_run["id"], lambda logs: "Step 1,300: return" in str(logs))


def test_a_report_s_summary_shows_as_artifacts(server, store):
    seeds(store, "slow", [1, 2, (3, None)])
    seeds(store, "fast", [4, 5, 6], "agent.gamma=0.5")
    variables = os.environ | {"PREFECT_API_URL": f"{server.url}/api", "ROLLYARD_STORE": str(store)}
    subprocess.run([sys.executable, "-P", "-c", COMPARE], env=variables, check=True, timeout=400)
    found = query(server, "artifacts", flow_run_named(server, "compared")["id"])
    tables = {a["description"]: json.loads(a["data"]) for a in found if a["type"] == "table"}
    assert [row["best"] for row in tables["Scores"]] == [
        "5 (1.742 to 8.258)",
        "2 (-1.258 to 5.258)",
    ]
    [chance] = tables["Probability of improvement"]
    assert (chance["recipe"], chance["over"]) == ("ppo gamma=0.5", "ppo gamma=0.99")
    assert chance["probability"].startswith("1 (0.39") and "do not show" in str(tables["Summary"])
    [partial] = tables["Metrics that some episodes lack"]
    assert (partial["metric"], partial["reported"], partial["episodes"]) == ("cost", 2, 3)
    assert tables["Runs without a score"] == [{"run": "lost", "reason": "[a](b)"}]
    assert [a["description"] for a in found if a["type"] == "image"] == [
        "Evaluations in environment 1"
    ]


def test_a_failure_is_a_failed_flow_run_and_one_message(server, store):
    faulty = (f"env.id={ENVS}:Faulty", "env.kwargs.fault=raise", "--name", "bad", "--store", store)
    _, errors = command("run", *TOY, *faulty, status=1, PREFECT_API_URL=f"{server.url}/api")
    assert errors.count("ValueError: cannot reach") == 1
    assert flow_run_named(server, "bad")["state_type"] == "FAILED"


def test_a_server_that_does_not_answer_is_bad_input(store, tmp_path):
    silent = servers.prefect(tmp_path).url  # a port of ours on which nothing was started
    _, errors = command("run", *TOY, "--store", store, status=2, PREFECT_API_URL=f"{silent}/api")
    assert "PREFECT_API_URL: cannot use the server" in errors and "Traceback" not in errors
    assert list(store.iterdir()) == []


def test_a_server_that_goes_away_after_the_checks_is_named():
    with (
        socket.socket() as deaf,
        temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{port_of(deaf)}/api"}),
        pytest.raises(RollyardError, match="server stopped answering"),
        connection(),
        reraising_errors("late"),
    ):
        pipeline({"run": "late", "uri": "", "attempt": ""}, return_state=True)


def port_of(unbound):
    unbound.bind(("127.0.0.1", 0))
    return unbound.getsockname()[1]


def test_results_are_json_in_the_store_without_a_server_too(with_prefect, run, unbroken):
    summary = run()
    assert summary.weights_sha256 == unbroken.weights_sha256
    folder = Path(summary.uri, "results")
    of_tasks = set(folder.glob("*-*.json"))
    refs = [json.loads(json.loads(path.read_text())["result"]) for path in of_tasks]
    assert [ref.keys() for ref in refs] == [{"uri", "sha256"}] * 14
    assert summary.rollout in [ref["uri"] for ref in refs]


def test_a_run_that_loses_the_race_to_register_its_result_storage_goes_on(store, monkeypatch):
    class Unregistered(RollyardStore):
        _block_type_name = "Unregistered Store"

    create, rivals = SyncPrefectClient.create_block_type, []

    def create_after_a_rival(client, block_type):
        rivals.append(create(client, block_type))
        return create(client, block_type)

    monkeypatch.setattr(SyncPrefectClient, "create_block_type", create_after_a_rival)
    folder = open_store(store)
    with connection():
        Unregistered.saved(folder)
        assert Unregistered.load(block_name(folder)).uri == folder.uri
    assert len(rivals) == 1


@pytest.mark.parametrize(("pressed", "ending"), [(False, Abort), (True, Cancelled)])
def test_a_parent_heeds_a_signal_that_its_work_never_looked_for(server, pressed, ending):
    @flow
    def parent():
        with get_client(sync_client=True) as client:
            if pressed:
                client.set_flow_run_state(current_flow_run().id, states.Cancelling(), force=True)
            with pytest.raises(ending), rescheduled_by_a_signal():
                signal.raise_signal(signal.SIGTERM)
            seen.append(client.read_flow_run(current_flow_run().id).state_name)

    seen = []
    with temporary_settings({PREFECT_API_URL: f"{server.url}/api"}), contextlib.suppress(Abort):
        parent(return_state=True)
    assert seen == ["Cancelling" if pressed else "AwaitingRetry"]
