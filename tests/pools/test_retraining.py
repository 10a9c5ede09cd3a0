"""The retrain deployment on a real server, with PPO."""

import json
import os
import re
import signal

import numpy as np
import onnxruntime
import pytest

import rollyard
from rollyard.infra.stores import open_store
from rollyard.tasks.records.model_registry import Model
from rollyard.tasks.runs.lookup import RunIndex
from tests.support.gate_policies import HERE, ask
from tests.support.pipelines import ROOT, combine, stored_run
from tests.support.sites import until

slow = pytest.mark.slow
FIRST, SECOND = "2026-01-01T03:00:00Z", "2026-01-02T03:00:00Z"
GUIDE = ROOT / "docs/guides/deployments.md"


def recipe(mark, *overrides):
    """It learns to aim at `mark`, and is evaluated by how near it comes to 1."""
    return combine(
        [
            f"env={{id: '{HERE}:Aim', count: 4, kwargs: {{mark: {mark}}}}}",
            "agent={kind: ppo, n_steps: 32, batch_size: 64, net_arch: [8], learning_rate: 0.01}",
            "steps=1000",
            "prefill.steps=8",
            "evaluate={every: 1000, episodes: 2, env: {kwargs: {mark: 1}}}",
            "rollout={episodes: 2, videos: 0}",
            *overrides,
        ]
    )


def deployment(site):
    return site.http.get("deployments/name/rollyard/retrain").raise_for_status().json()


def fire(site, time, **parameters):
    """The scheduled time is the seed."""
    state = {"type": "SCHEDULED", "state_details": {"scheduled_time": time}}
    path = f"deployments/{deployment(site)['id']}/create_flow_run"
    return site.post(path, {"parameters": parameters, "state": state})


def events(site, resource, count):
    def arrived():
        only = {"resource": {"id": [resource]}, "order": "ASC"}
        found = site.post("events/filter", {"filter": only})["events"]
        return len(found) >= count and found

    return until(arrived, "the events")


def shot(site, model):
    return rollyard.load_policy(f"model:{model}@production", store=site.store).act([0])[0]


def test_a_better_policy_is_promoted_a_worse_one_rejected_and_rollback_restores_the_first(site):
    rollyard.run(recipe(0), store=site.folder / "by-hand", name="first")
    source = open_store(site.folder / "by-hand")
    for file in source.files():
        open_store(site.store).write(file.key, source.read(file.key))
    ask(site.store, "first", model="archer")
    first = shot(site, "archer")
    trigger = json.loads(re.search(r"```json(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL)[1])
    notify = {"name": "notify", "trigger": trigger, "actions": [{"type": "do-nothing"}]}
    automation = site.post("automations/", notify)["id"]

    better = site.result_of(site.ending_of(fire(site, FIRST, model="archer", overrides=recipe(1))))
    assert (better["verdict"], better["version"], better["production"]) == ("promote", 2, 2)
    model = Model(open_store(site.store), "archer")
    card = rollyard.models("archer", "production", store=site.store).model_dump()
    assert (card["parent"], card["onnx"]) == ("model:archer@1", better["onnx"])
    assert card["config"]["stop"]["seconds"] == 3600
    session = onnxruntime.InferenceSession(model.store.read(model.store.key_of(better["onnx"])))
    [[action]] = session.run(["action"], {"observation": np.zeros((1, 1), np.float32)})
    assert action == pytest.approx(shot(site, "archer"), abs=1e-5) and action > first + 0.5

    worse = site.result_of(site.ending_of(fire(site, SECOND, model="archer", overrides=recipe(-1))))
    assert (worse["verdict"], worse["production"], worse["onnx"]) == ("reject", 2, None)
    promoted, rejected = events(site, "rollyard.model.archer", 2)
    assert promoted["event"] == "rollyard.model.promoted"
    assert promoted["payload"]["onnx"] == better["onnx"]
    assert rejected["event"] == "rollyard.model.rejected"
    assert rejected["payload"]["run"] == "retrain-archer-20260102-030000"
    fired = events(site, f"prefect.automation.{automation}", 2)
    assert "prefect.automation.triggered" in [event["event"] for event in fired]
    site.http.delete(f"automations/{automation}").raise_for_status()

    assert site.command("rollback", "archer", "--json")[0]["production"] == 1
    assert shot(site, "archer") == first
    assert events(site, "rollyard.model.archer", 3)[2]["event"] == "rollyard.model.rolled-back"


@slow
def test_a_scheduled_firing_starts_from_scratch_and_its_retries_train_and_gate_once(site, tmp_path):
    assert not deployment(site)["schedules"][0]["active"]
    (tmp_path / "hold").touch()
    (site.project / "by_eye.py").write_text("def aim(observation):\n    return -1.5\n")
    config = recipe(1, f"env.kwargs.folder=in {tmp_path}", "steps=1e9", "evaluate.every=1e9")
    settings = {"model": "novice", "config": config, "seconds": 2, "cron": "* * * * *"}
    site.deploy(f"retrain={json.dumps(settings)}", "retrain.gate.incumbent=by_eye:aim")
    try:
        [firing] = until(lambda: site.flow_runs("retrain-novice"), "a firing")
        until((tmp_path / "diary").exists, "the gate")
    finally:
        site.deploy("retrain.active=false")
    name = firing["name"]
    state = stored_run(site.store, name).state
    assert (
        firing["auto_scheduled"] and state.stopped_by == "seconds" and not state.config["init_from"]
    )
    os.kill(state.attempt.pid, signal.SIGKILL)
    assert site.ending_of(firing)["type"] == "CRASHED"

    (tmp_path / "hold").unlink()
    retry = {"type": "SCHEDULED", "name": "AwaitingRetry"}  # as the UI's button sends
    site.post(f"flow_runs/{firing['id']}/set_state", {"state": retry})
    # Prefect's worker may report the crash once more, after the retry has begun.
    until(lambda: site.flow_runs(name)[0]["state_type"] == "COMPLETED", "the retry")
    result = site.result_of(site.ending_of(firing))
    assert (result["version"], result["incumbent"]["name"]) == (1, "by_eye:aim")
    again = fire(site, firing["expected_start_time"])  # a completed one cannot be retried
    assert site.result_of(site.ending_of(again)) == result | {"repeated": True}
    assert stored_run(site.store, name).state == state
    seeds = list(map(int, (tmp_path / "diary").read_text().split()))
    assert seeds == [seeds[0], *result["seeds"], *result["seeds"]]
    assert len(events(site, "rollyard.model.novice", 1)) == 1

    site.deploy(f"retrain={json.dumps(settings)}")
    assert not deployment(site)["schedules"][0]["active"]
    assert "incumbent: by_eye:aim" in deployment(site)["parameters"]["gate"]


@slow
def test_changed_spaces_and_a_missing_model_are_refused_and_a_version_keeps_its_code(site, toy):
    placed = site.corridor("placed-model", "agent.kind=toy", "train.pool=process")
    site.command("run", *placed)
    site.command("promote", "placed-model", "--model", "corridor")
    open_store(site.store).delete("placed-model")
    scoring = site.submit("rollyard/evaluate", ref="model:corridor@production", code="")
    assert site.result_of(site.ending_of(scoring))["mean_return"] == toy["mean_return"]

    refused = site.ending_of(fire(site, FIRST, model="corridor", overrides=recipe(1)))
    assert "the model corridor: its observation is Box(-1.0, 1.0" in refused["message"]
    assert not RunIndex(open_store(site.store)).starting_with("retrain-corridor")
    assert "Give a model" in site.ending_of(fire(site, FIRST, model=""))["message"]
