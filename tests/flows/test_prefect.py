"""A run as a real Prefect server on PostgreSQL sees it."""

import base64
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from xml.etree import ElementTree

import httpx
import pytest
import yaml
from prefect import flow, get_client, states
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.events import Event
from prefect.exceptions import Abort
from prefect.flow_engine import run_flow
from prefect.logging.handlers import APILogHandler
from prefect.settings import (
    PREFECT_API_URL,
    PREFECT_CLIENT_MAX_RETRIES,
    PREFECT_CLIENT_RETRY_EXTRA_CODES,
    temporary_settings,
)
from prefect.utilities.names import generate_slug

import rollyard
from rollyard import InputError, RollyardError
from rollyard.core.errors import Cancelled, LostError
from rollyard.flows import deployed, model_events
from rollyard.flows.deployments.flow_runs import current_flow_run, typed_name
from rollyard.flows.deployments.key_order import require_written_order
from rollyard.flows.deployments.parameters import parse_keys
from rollyard.flows.errors_and_cancellation import reraising_errors, rescheduled_by_a_signal
from rollyard.flows.pipeline import pipeline
from rollyard.flows.results import RollyardStore, block_name
from rollyard.flows.server import connection
from rollyard.flows.work_pools.requirements import require_ready
from rollyard.infra.stores import open_store
from rollyard.tasks.config.yaml_parser import dump_yaml
from rollyard.tasks.groups.group import find_group
from rollyard.tasks.runs.run import RunHandle, open_run_handle
from tests.support import servers
from tests.support.gate_policies import FAIR, GOOD, ask, shelve
from tests.support.jobs import claimed
from tests.support.pipelines import ENVS, ROOT, TOY, combine, command, config_of, stored_run
from tests.support.scored_runs import failed_group, seeds
from tests.support.sites import deploy_here, until

COMPARE = """
from rollyard.flows.artifacts import show_report
from rollyard.infra.stores import open_store
from rollyard.tasks.groups.group import find_group
from prefect import flow

@flow(flow_run_name="compared")
def compare():
    show_report(find_group(open_store(), "both"))

compare()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with servers.Postgres().running() as database:
        server = servers.prefect(tmp_path_factory.mktemp("prefect"), database=database).start()
        server.database = database
        yield server
        APILogHandler().flush()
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
    assert summary["snapshot"] in artifacts["markdown"]
    assert re.search("<td>absent</td>.*<td>0 of 4</td>", artifacts["markdown"])
    assert "/seen/report.html?response-content-type=text%2Fhtml" in artifacts["markdown"]
    chart = ElementTree.fromstring(base64.b64decode(artifacts["image"].partition(",")[2]))
    assert len(chart.findall(".//{*}polyline")[-1].get("points").split()) == 4
    query(server, "logs", flow_run["id"], lambda logs: "Step 1,300: return" in str(logs))


def test_a_report_s_summary_shows_as_artifacts(server, store):
    seeds(store, "slow", [1, 2, (3, None)])
    seeds(store, "fast", [4, 5, 6], "agent.gamma=0.5")
    variables = os.environ | {"PREFECT_API_URL": f"{server.url}/api", "ROLLYARD_STORE": str(store)}
    failed_group(store, "both", [*open_store(store).names(), "[a](b)"])
    subprocess.run([sys.executable, "-P", "-c", COMPARE], env=variables, check=True, timeout=400)
    found = query(server, "artifacts", flow_run_named(server, "compared")["id"])
    tables = {a["description"]: json.loads(a["data"]) for a in found if a["type"] == "table"}
    assert [row["best"] for row in tables["Scores"]] == [
        "5 (1.742 to 8.258)",
        "2 (-1.258 to 5.258)",
    ]
    [chance] = tables["Probability of improvement"]
    assert (chance["recipe"], chance["over"]) == ("ppo gamma=0.5", "ppo gamma=0.99")
    assert chance["probability"].startswith("1 (0.39")
    [summary] = (a["data"] for a in found if a["type"] == "markdown")
    headline = "ppo gamma=0.5: return 5 (95% interval 1.742 to 8.258, 3 seeds). The seeds do not"
    assert summary.startswith(f"<h2>{headline}")
    assert "cannot open the store's files" in summary
    assert f"{store}/_groups/both/report.html" in summary
    [partial] = tables["Metrics that some episodes lack"]
    assert (partial["metric"], partial["reported"], partial["episodes"]) == ("cost", 2, 3)
    assert [row["run"] for row in tables["Runs without a score"]] == ["[a](b)"]
    assert [a["description"] for a in found if a["type"] == "image"] == [
        "<p>Evaluation return in Maze-v0</p>"
    ]


def test_a_failure_is_a_failed_flow_run_and_one_message(server, store):
    faulty = (f"env.id={ENVS}:Faulty", "env.kwargs.fault=raise", "--name", "bad", "--store", store)
    _, errors = command("run", *TOY, *faulty, status=1, PREFECT_API_URL=f"{server.url}/api")
    assert errors.count("ValueError: cannot reach") == 1
    assert flow_run_named(server, "bad")["state_type"] == "FAILED"


def test_task_runs_reach_a_server_that_is_named_after_a_run_without_one(server, with_prefect, run):
    run("steps=200", name="before")
    with temporary_settings({PREFECT_API_URL: f"{server.url}/api"}):
        run("steps=200", name="after")
    tasks = query(server, "task_runs", flow_run_named(server, "after")["id"], lambda t: len(t) > 4)
    assert {"prefill", "rollout"} <= {task["name"].partition("-")[0] for task in tasks}


@pytest.fixture
def fire(server, store, caplog):
    """Deploys, and runs a deployment as a worker would. Returns the flow run once it has ended."""

    def run(name, /, *settings, **parameters):
        deploy_here(store, *settings)
        found = client.read_deployment_by_name(f"rollyard/{name}")
        new = client.create_flow_run_from_deployment(found.id, parameters=parameters)
        run_flow(getattr(deployed, name), client.read_flow_run(new.id), return_type="state")
        return client.read_flow_run(new.id).model_dump(mode="json")

    store.mkdir()
    caplog.set_level("INFO", "rollyard")  # as the flows do, but undone afterwards
    with (
        temporary_settings({PREFECT_API_URL: f"{server.url}/api"}),
        get_client(sync_client=True) as client,
    ):
        yield run


SHOP = [*TOY, f"env.id={ENVS}:Shop", "steps=400"]
PRICES = "env.kwargs.prices={zebra: 2, ant: 1, most: .inf, many: 1e20, text: '1e5'}"


def test_a_schedule_gets_its_config_as_written_and_no_advice_that_it_cannot_take(fire, store):
    flow_run = fire("nightly", {"nightly": {"config": [*SHOP, PRICES], "active": False}})
    assert flow_run["state_type"] == "COMPLETED", flow_run["state"]
    prices = stored_run(store, flow_run["name"]).config.env.kwargs["prices"]
    assert repr(prices) == "{'zebra': 2, 'ant': 1, 'most': inf, 'many': 1e+20, 'text': '1e5'}"

    changed = flow_run["parameters"] | {"overrides": dump_yaml(combine(SHOP))}
    with get_client(sync_client=True) as client:
        client.update_flow_run(flow_run["id"], parameters=changed)
    refusal = retried(flow_run, flow=deployed.nightly)["state"]["message"]
    assert refusal.endswith("Restore them, or submit a new flow run.")


def test_a_finished_run_shows_its_result_and_fresh_starts_it_anew_once(fire, server, store):
    form = {"overrides": dump_yaml(combine([*TOY, "steps=400"])), "name": "twice\n"}
    assert fire("pipeline", **form)["state_type"] == "COMPLETED"
    again = query(server, "artifacts", fire("pipeline", **form)["id"])
    assert "<h2>Mean return" in str(again)
    second = fire("pipeline", **form, fresh=True)
    assert retried(second)["run_count"] == 2
    assert [name for name in open_store(store).names() if "twice" in name] == ["twice", "twice~2"]
    assert [a["type"] for a in query(server, "artifacts", second["id"])].count("markdown") == 1


def retried(flow_run, after=None, flow=deployed.pipeline):
    """Runs a flow run again, as after the UI's Retry. `after` is the state that it ended in."""
    with get_client(sync_client=True) as client:
        for state in filter(None, [after, states.AwaitingRetry()]):
            client.set_flow_run_state(flow_run["id"], state, force=True)
        run_flow(flow, client.read_flow_run(flow_run["id"]), return_type="state")
        return client.read_flow_run(flow_run["id"]).model_dump(mode="json")


def test_a_cancel_bars_a_restart_after_a_crash_but_not_a_retry(fire, store):
    done = fire("pipeline", overrides=dump_yaml(combine([*TOY, "steps=400"])))
    run = stored_run(store, done["name"])
    assert re.fullmatch(r"walk-toy-s0-\w{8}", run.name)
    run.update(lambda state: state.but(status="running", rollout=None).cancel())
    assert retried(done, after=states.Crashed())["state_type"] == "CANCELLED"
    assert retried(done)["state_type"] == "COMPLETED" and run.refresh().status == "completed"


def test_a_rollouts_summary_has_its_score_and_its_video(fire, server, unbroken):
    form = {"ref": unbroken.snapshot, "episodes": 2, "videos": 1}
    refusal = fire("rollout", "deployments=[rollout]", **form)["state"]["message"]
    assert refusal.endswith("switch on `trust`.")
    found = query(server, "artifacts", fire("rollout", **form, trust=True)["id"])
    [summary] = (artifact for artifact in found if artifact["type"] == "markdown")
    assert re.match(r"<h2>Mean return \S+ \(95% interval .*, 2 episodes\)", summary["data"])
    assert "video-00000.mp4" in summary["data"]


def test_a_name_that_prefect_has_made_up_is_not_the_runs():
    def taken(name):
        return typed_name(FlowRun(flow_id=uuid.uuid4(), name=name))

    assert {taken(name) for name in ["Sleek-Barbet", *map(generate_slug, [2] * 300)]} == {None}
    typed = ["ppo-baseline", "Small-network", " My first run"]
    assert [*map(taken, typed)] == ["ppo-baseline", "Small-network", "My-first-run"]


def test_a_config_file_that_was_not_deployed_is_refused(fire):
    ending = fire("pipeline", config="mine.yaml")["state"]
    assert (ending["name"], ending["message"][:28]) == ("Refused", "config: no code is deployed.")


def test_a_config_that_postgres_has_reordered_is_refused(fire, store):
    overrides = combine([*SHOP, "env.kwargs.prices={zebra: 2, ant: 1}"])
    ending = fire("pipeline", overrides=overrides, name="sorted")["state"]
    assert ending["name"] == "Refused"
    assert ending["message"].startswith("env.kwargs.prices: the order of its keys is lost")
    assert "sorted" not in open_store(store).names()


@pytest.mark.parametrize(
    ("sent", "refused"),
    [
        ({"overrides": {"env.kwargs": {"length": 9, "prices": {"a": 1}}}}, None),
        ({"overrides": {"env.kwargs.length": 9, "env.kwargs.ant": 1}}, None),
        ({"overrides": "env.kwargs: {a: 1, b: 2}"}, None),
        ({"overrides": {"env.kwargs": {"bb": 1, "a": 2}}}, None),  # this server keeps the order
        ({"overrides": {"env.kwargs.a": 1, "env.kwargs.b": 2}}, "env.kwargs"),
        ({"overrides": {"env.kwargs.prices.a": [{"x": 1, "y": 2}]}}, "env.kwargs.prices.a[0]"),
        ({"overrides": {"evaluate.env.kwargs": {"a": 1, "b": 2}}}, "evaluate.env.kwargs"),
        (
            {
                "overrides": {
                    "train.hooks": [
                        {
                            "id": "tests.support.hooks:Remembering",
                            "kwargs": {"what": {"a": 1, "b": 2}},
                        }
                    ]
                }
            },
            "train.hooks[0].kwargs.what",
        ),
        ({"gate": {"env.kwargs": {"a": 1, "b": 2}}, "overrides": ""}, "gate.env.kwargs"),
    ],
)
def test_an_object_is_refused_only_if_its_lost_order_could_matter(sent, refused):
    config = config_of(*SHOP, parse_keys(sent["overrides"], "overrides"))
    refusal = pytest.raises(InputError, match=re.escape(f"{refused}: the order"))
    with refusal if refused else contextlib.nullcontext():
        require_written_order(config, sent)


def test_a_run_whose_keys_have_another_order_is_not_taken_for_the_same(run):
    run(*SHOP, "env.kwargs.prices={zebra: 2, ant: 1}")
    with pytest.raises(InputError, match="has changed since it last ran"):
        run(*SHOP, "env.kwargs.prices={ant: 1, zebra: 2}")


@pytest.mark.slow
def test_a_group_gets_text_in_its_order_and_refuses_a_reordered_object(fire, store):
    sweep = {"sweep": [{"env.kwargs.zebra": 2, "env.kwargs.ant": 1}]}
    config = combine(SHOP) | sweep
    assert fire("pipeline", overrides=config)["state"]["message"].startswith("env.kwargs: the ord")
    assert fire("pipeline", overrides=dump_yaml(config), name="shops")["state_type"] == "COMPLETED"
    [member] = find_group(open_store(store), "shops").runs()
    assert list(member.config.env.kwargs) == ["zebra", "ant"]


def test_text_that_postgres_cannot_hold_loses_no_log_line_and_no_state(fire, server):
    flow_run = fire("pipeline", overrides=dump_yaml(combine([*TOY, f"env.id={ENVS}:Garbled"])))
    shown = "raw \\x00 \\udcff bytes"
    assert flow_run["state_type"] == "FAILED" and shown in flow_run["state"]["message"]

    def has_lines(logs):
        return {"first", shown, "last"} <= {log["message"] for log in logs}

    query(server, "logs", flow_run["id"], has_lines)
    query(server, "task_runs", flow_run["id"], lambda tasks: shown in messages_of(tasks))


@pytest.mark.integration
def test_a_restart_of_postgres_is_waited_out_or_loses_only_the_job(server, store, monkeypatch):
    run = open_run_handle(claimed(store, "prefill.pool=process"))
    job = RunHandle(run=run.name, uri=run.folder.uri, attempt=run.state.jobs[0].id)
    monkeypatch.setenv("PREFECT__FLOW_RUN_ID", str(uuid.uuid4()))
    restart = threading.Timer(1, server.database.start)
    with temporary_settings({PREFECT_API_URL: f"{server.url}/api"}):
        server.database.stop()
        try:
            with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
                with pytest.raises(LostError, match=r"stopped answering.*503.*same command"):
                    require_ready(run.config.placements())
                with pytest.raises(LostError, match="stopped answering"):
                    deployed._run_job(job)
        finally:
            restart.start()
        with get_client(sync_client=True) as client:  # with the settings that a worker has
            client.read_flows()
    restart.join()
    assert run.refresh().is_live and "stopped answering" in run.state.jobs[0].attempt.ending


def with_the_kubernetes_workers_settings():
    manifest = next(yaml.safe_load_all((ROOT / "infra/kubernetes/worker.yaml").read_text()))
    worker = manifest["spec"]["template"]["spec"]["containers"][0]
    variables = {each["name"]: each.get("value") for each in worker["env"]}
    codes = PREFECT_CLIENT_RETRY_EXTRA_CODES
    return temporary_settings({codes: variables[codes.name]})


@pytest.mark.parametrize("settings", [connection, with_the_kubernetes_workers_settings])
def test_the_500_that_another_server_answers_during_a_restart_is_retried(
    server, monkeypatch, settings
):
    send, failures = httpx.HTTPTransport.handle_request, [httpx.Response(500)]

    def answer(transport, request):
        fails = failures and request.url.path.endswith("flows/filter")
        return failures.pop() if fails else send(transport, request)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", answer)
    named = temporary_settings({PREFECT_API_URL: f"{server.url}/api"})
    with named, settings(), get_client(sync_client=True) as client:
        assert isinstance(client.read_flows(), list) and not failures


def messages_of(runs):
    return " ".join(run["state"]["message"] or "" for run in runs if run["state"])


def test_promote_and_rollback_emit_their_events(server, store, unbroken):
    api, resource = f"{server.url}/api", "rollyard.model.heard"
    ask(store, shelve(store, unbroken.snapshot, FAIR), model="heard")
    better = shelve(store, unbroken.snapshot, GOOD)
    command("promote", better, "--model", "heard", "--store", store, PREFECT_API_URL=api)
    with temporary_settings({PREFECT_API_URL: api}):
        rollyard.rollback("heard", store=store)

    def events():
        only = {"filter": {"resource": {"id": [resource]}, "order": "ASC"}}
        found = httpx.post(f"{api}/events/filter", json=only).json()["events"]
        return len(found) == 2 and {event["event"]: event["payload"] for event in found}

    found = until(events, "the events")
    promoted = found["rollyard.model.promoted"]
    assert (promoted["production"], promoted["run"]) == (2, f"skill-{GOOD}")
    assert found["rollyard.model.rolled-back"] == {
        "model": "heard",
        "reason": "Version 2 is withdrawn.",
        "withdrawn": [2],
        "production": 1,
    }


def test_an_event_that_cannot_be_sent_is_a_warning(caplog):
    with (
        socket.socket() as deaf,
        temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{port_of(deaf)}/api"}),
    ):
        model_events.send(
            Event(event="rollyard.model.promoted", resource={"prefect.resource.id": "a"})
        )
    assert "Prefect was not sent the event rollyard.model.promoted" in caplog.text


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
