"""Runs that start from Prefect: its command line, a schedule, and the UI."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
from datetime import UTC, datetime

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from rollyard.infra.stores import open_store
from rollyard.tasks.runs.lookup import RunIndex
from rollyard.tasks.runs.run_summary import summarize, summarize_all
from tests.support import pipelines
from tests.support.browsers import PrefectUI, chromium, photograph
from tests.support.pipelines import ROOT, stored_run
from tests.support.sites import Gate, Site, is_alive, until

slow = pytest.mark.slow


def corridor(site, **more):
    return {**pipelines.combine([site.project / "corridor.yaml", "agent.kind=toy"]), **more}


def holdings(site):
    kinds = ("deployments", "work_pools", "automations", "block_documents")
    changing = ("updated", "status", "last_polled", "active_slots")  # by a worker's polling
    return [
        {key: value for key, value in thing.items() if key not in changing}
        for kind in kinds
        for thing in sorted(site.post(f"{kind}/filter"), key=lambda thing: thing["id"])
    ]


def test_deploying_again_changes_nothing(site):
    first = site.deploy("pools.second.type=process")
    before = holdings(site)
    second = site.deploy("pools.second.type=process")
    assert second == [change | {"outcome": "unchanged"} for change in first]
    assert holdings(site) == before
    assert {change["kind"] for change in first} == {
        *("pool", "result storage", "code", "deployment", "automation")
    }

    [pipeline] = [d for d in site.post("deployments/filter") if d["name"] == "pipeline"]
    form = pipeline["parameter_openapi_schema"]
    assert "cartpole" in form["definitions"]["Preset"]["enum"] and not form.get("required")
    assert form["properties"]["config"]["enum"] == ["", "corridor.yaml"]


@slow
def test_what_a_deploy_leaves_out_stays(site):
    site.deploy("nightly={cron: '30 4 1 1 *', timezone: Europe/Oslo, config: pendulum}")
    before = holdings(site)
    assert {change["outcome"] for change in site.deploy("pools.second={}")} == {"unchanged"}
    _, errors = site.command("deploy", status=2, ROLLYARD_STORE="")
    assert f"The deployments use the store {site.store}" in errors and holdings(site) == before


@slow
def test_prefect_deployment_run_trains_the_users_code_and_plays_its_snapshot(site, toy):
    overrides = json.dumps(json.dumps(corridor(site, **{"train.pool": "process"})))  # as text
    arguments = ("--param", f"overrides={overrides}", "--param", "name=asked", "--watch")
    site.prefect("deployment", "run", "rollyard/pipeline", *arguments)
    summary = site.result_of(site.ending_of(site.flow_runs("asked")[0]))
    site.assert_same(summary, toy)

    scoring = site.submit("rollyard/evaluate", ref="asked")
    playing = site.submit("rollyard/rollout", ref="asked@latest", episodes=2)
    mistaken = site.submit("rollyard/pipeline", preset="cartpole", overrides={"stepz": 1})
    assert site.result_of(site.ending_of(scoring))["mean_return"] == toy["mean_return"]
    played = site.result_of(site.ending_of(playing))
    assert played["rollout"].startswith(f"{site.store}/_rollouts/asked-3000-")
    assert len(open_store(played["rollout"]).names()) == 2 + 1
    assert site.ending_of(mistaken)["message"] == "stepz: unknown key. Did you mean steps?"


@slow
def test_a_schedule_fires_never_overlaps_and_a_retry_resumes(site):
    site.gate.order = "hold"
    config = json.dumps(["corridor.yaml", "agent.kind=toy", f"env.kwargs.gate={site.gate.url}"])
    site.deploy(f"nightly={{cron: '* * * * *', timezone: asia/tokyo, config: {config}}}")
    try:
        [first] = until(lambda: site.flow_runs("nightly"), "a firing")
        time = datetime.fromisoformat(first["expected_start_time"]).astimezone(UTC)
        name = f"nightly-{time:%Y%m%d-%H%M}00"
        assert first["auto_scheduled"] and first["name"] == name
        state = site.await_state(name, lambda state: state.checkpoints, "a checkpoint")
        assert state.config["seed"] == int(f"{time:%Y%m%d%H%M}00")

        only = {"flow_runs": {"state": {"name": {"any_": ["Skipped"]}}}}
        skipped = until(lambda: site.post("flow_runs/filter", only), "a second firing")[0]
        assert skipped["state"]["message"] == f"{name} is still running."
    finally:
        site.deploy("nightly.active=false")

    os.kill(state.attempt.pid, signal.SIGKILL)
    assert site.ending_of(first)["type"] == "CRASHED"
    site.gate.order = "go"
    retry = {"type": "SCHEDULED", "name": "AwaitingRetry"}  # as the UI's button sends
    site.post(f"flow_runs/{first['id']}/set_state", {"state": retry})
    # Prefect's worker may report the first crash once more, after the retry has begun.
    until(lambda: site.flow_runs(name)[0]["state_type"] == "COMPLETED", "the retry")
    summary = site.result_of(site.ending_of(first))
    assert (summary["run"], summary["status"], summary["exact"]) == (name, "completed", True)
    logs = site.post("logs/filter", {"logs": {"flow_run_id": {"any_": [first["id"]]}}})
    assert any(log["message"].startswith("Resuming from step") for log in logs)


@slow
def test_a_parent_that_gets_sigterm_saves_and_its_worker_starts_it_again(site, toy):
    site.gate.order = "hold"
    overrides = corridor(site, **{"env.kwargs.gate": site.gate.url})
    flow_run = site.submit("rollyard/pipeline", overrides=overrides, name="evicted")
    first = site.await_state("evicted", lambda state: state.checkpoints, "a checkpoint").attempt
    os.kill(first.pid, signal.SIGTERM)
    until(lambda: not is_alive(first.pid), "its end")
    site.gate.order = "go"
    site.assert_same(site.result_of(site.ending_of(flow_run)), toy)
    states = site.http.get("flow_run_states/", params={"flow_run_id": flow_run["id"]}).json()
    names = [state["name"] for state in states]
    assert "AwaitingRetry" in names and "Crashed" not in names


@slow
def test_prefect_yaml_deploys_with_prefects_own_command(tmp_path, monkeypatch):
    with Site(tmp_path, "127.0.0.1").running() as site:
        site.enter(monkeypatch)
        for pool in ("rollyard", "process"):
            site.prefect("work-pool", "create", pool, "--type", "process")
        template = ("--base-job-template", ROOT / "infra/kubernetes/pool.json")
        site.prefect("work-pool", "create", "kubernetes", "--type", "kubernetes", *template)
        site.prefect("deploy", "--all", cwd=ROOT)
        deployed = {d["name"]: d for d in site.post("deployments/filter")}
        assert deployed.keys() == {
            *("pipeline", "nightly", "retrain", "evaluate", "rollout", "process", "kubernetes")
        }
        assert all(not d["pull_steps"] and not d["path"] for d in deployed.values())
        [nightly] = deployed["nightly"]["schedules"]
        assert not nightly["active"] and nightly["schedule"]["timezone"] == "UTC"
        assert not deployed["retrain"]["schedules"][0]["active"]

        for pool in ("rollyard", "process"):
            site.start_worker(pool)
        site.await_workers("process")
        small = {"steps": 3000, "rollout.videos": 0, "train.pool": "process"}
        flow_run = site.submit(
            "rollyard/pipeline", preset="cartpole", overrides=small, name="plain"
        )
        assert site.ending_of(flow_run)["type"] == "COMPLETED"
        assert stored_run(site.store, "plain").state.status == "completed"


@contextlib.contextmanager
def up(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "project").mkdir(exist_ok=True)
    options = ("--port", port, "--home", folder / "home", "--json")
    with pipelines.start("up", *options, cwd=folder / "project") as process:
        try:
            yield process, json.loads(process.stdout.readline() or process.stderr.read())
            programs = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 0
            assert not any(is_alive(program.pid) for program in programs)
        finally:
            process.kill()


@slow
def test_stopping_up_saves_a_detached_run_which_resumes_with_the_next_start(tmp_path, toy):
    project = shutil.copytree(ROOT / "tests/support/project", tmp_path / "project")
    gate = Gate("127.0.0.1")
    gate.order = "hold"
    arguments = ("corridor.yaml", "agent.kind=toy", f"env.kwargs.gate={gate.url}", "--name", "nap")
    with up(tmp_path):
        lines = (tmp_path / "home/env").read_text().splitlines()
        variables = dict(shlex.split(line)[1].split("=", 1) for line in lines)
        pipelines.command("run", *arguments, "--detach", cwd=project, **variables)
        until(lambda: stored_run(project / "runs", "nap").state.checkpoints, "a checkpoint")
    assert stored_run(project / "runs", "nap").state.error == "Stopped by SIGTERM."
    gate.order = "go"
    with up(tmp_path):
        until(lambda: stored_run(project / "runs", "nap").state.rollout, "the end")
    gate.shutdown()
    assert summarize(stored_run(project / "runs", "nap")).weights_sha256 == toy["weights_sha256"]


@pytest.fixture
def yard(tmp_path):
    with up(tmp_path) as running:
        yield running


@slow
def test_up_serves_a_ui_in_which_a_preset_and_run_are_enough(yard, tmp_path):
    process, yard = yard
    home, store = tmp_path / "home", tmp_path / "project/runs"
    password = (home / "password").read_text().strip()
    assert {(home / name).stat().st_mode & 0o777 for name in ("password", "env")} == {0o600}
    assert httpx.post(f"{yard['url']}/api/deployments/filter").status_code == 401
    programs = psutil.Process(process.pid).children(recursive=True)
    sockets = [s for program in programs for s in program.net_connections() if s.status == "LISTEN"]
    assert {s.laddr.ip for s in sockets} == {"127.0.0.1"}

    with chromium() as browser:
        ui = PrefectUI(browser, yard["url"], password)
        ui.open_form("pipeline")
        ui.choose("preset", "cartpole")
        ui.field("overrides").fill("rollout: {videos: 1, episodes: 20}")
        flow_run = ui.submit()
        ui.rest()
        auth, address = tuple(password.split(":")), f"{yard['url']}/api/flow_runs/{flow_run['id']}"
        until(lambda: httpx.get(address, auth=auth).json()["end_time"], "the run")
        [summary] = summarize_all(RunIndex(open_store(store)).all())
        assert summary.mean_return >= 475 and len(summary.videos) == 1
        assert summary.run.startswith("cartpole-v1-ppo-s0-")

        ui.page.unroute_all()
        ui.open_flow_run(flow_run, "Artifacts")
        for text in ("17 Task runs", "100,000 of 100,000 steps", "Mean return by step", "Summary"):
            expect(ui.page.get_by_text(text)).to_be_visible()
        photograph(ui.page, "up-artifacts")
        link = ui.summary(flow_run).get_by_role("link", name="Report")
        expect(link).to_be_visible()
        photograph(ui.page, "up-summary")
        link.click()
        expect(ui.page.frame_locator("iframe").locator("h1")).to_have_text(summary.run)
