"""Groups on a real server: with steps on pools, handed over, and started from Prefect."""

import signal

import psutil
import pytest

from rollyard.infra.stores import open_store
from rollyard.tasks.groups.group import find_group
from tests.support import pipelines
from tests.support.pipelines import finish
from tests.support.sites import is_alive, until

pytestmark = pytest.mark.slow


def arguments(site, name, *overrides):
    return ["run", *site.corridor(name, "agent.kind=toy", *overrides), "--seeds", "0,1", "--json"]


def children_of(site, flow_run):
    only = {"flow_runs": {"parent_flow_run_id": {"any_": [flow_run["id"]]}}}
    return sorted(site.post("flow_runs/filter", only), key=lambda child: child["name"])


def start_held(site, name, *more):
    site.gate.order = "hold"
    process = site.start(*arguments(site, name, "sweep.concurrency=1", *more))
    site.await_state(f"{name}-s0", lambda state: state.checkpoints, "a checkpoint")
    return process


def parent_of(site, name):
    return [run for run in site.flow_runs(name) if run["name"] == name][-1]


def test_members_are_subflows_whose_steps_run_on_pools(site, toy):
    result, _ = site.command(*arguments(site, "placed", "train.pool=process"))
    site.assert_same(result["runs"][0], toy)
    parent = parent_of(site, "placed")
    members = children_of(site, parent)
    assert [member["name"] for member in members] == ["placed-s0", "placed-s1"]
    assert {site.ending_of(run)["type"] for run in [parent, *members]} == {"COMPLETED"}
    assert [job["name"] for job in children_of(site, members[1])] == ["placed-s1-train"]
    only = {"artifacts": {"flow_run_id": {"any_": [parent["id"]]}}}
    assert result["report"] in str(site.post("artifacts/filter", only))
    only = {"logs": {"flow_run_id": {"any_": [members[1]["id"]]}}}
    assert "The report is at" in str(site.post("logs/filter", only))


def test_a_detached_group_resumes_at_a_retry_and_is_extended_by_name(site, toy):
    result, _ = finish(start_held(site, "away", "--detach"))
    assert result["status"] == "running"
    parent = psutil.Process(find_group(open_store(site.store), "away").state.attempt.pid)
    family = parent.children(recursive=True)
    parent.kill()
    assert site.ending_of(parent_of(site, "away"))["type"] == "CRASHED"
    until(lambda: not any(is_alive(child.pid) for child in family), "its members to end")
    site.gate.order = "go"
    retry = {"state": {"type": "SCHEDULED", "name": "AwaitingRetry"}}  # as the UI's button sends
    site.post(f"flow_runs/{parent_of(site, 'away')['id']}/set_state", retry)
    until(lambda: parent_of(site, "away")["state_type"] == "COMPLETED", "the retry")
    done = site.result_of(site.ending_of(parent_of(site, "away")))
    assert [run["status"] for run in done["runs"]] == ["completed"] * 2
    site.assert_same(done["runs"][0], toy)

    more = site.submit("rollyard/pipeline", name="away", overrides={"sweep.seeds": 2}, code="")
    assert [run["seed"] for run in site.result_of(site.ending_of(more))["runs"]] == [0, 1, 2]
    site.assert_nothing_runs("away")


def test_a_search_with_the_users_code_is_handed_over_and_extended_from_the_form(site):
    keys = ("agent.kind=toy", "search={retest: 1, seeds: 1, space: {agent.n_steps: [4, 8, 12]}}")
    site.command("tune", *site.corridor("tuned", *keys), "--trials", "2", "--detach")
    first = site.result_of(site.ending_of(parent_of(site, "tuned")))
    assert len(first["trials"]) == len(first["retests"]) == 2 and first["best"] is not None
    more = site.submit("rollyard/pipeline", name="tuned", trials=3, code="")
    assert len(site.result_of(site.ending_of(more))["trials"]) == 3
    only = {"artifacts": {"flow_run_id": {"any_": [more["id"]]}}}
    assert "did best" in str(site.post("artifacts/filter", only))


def test_the_pipeline_deployment_takes_a_sweep_and_fails_if_a_member_does(site, toy):
    config = pipelines.combine([site.project / "corridor.yaml", "agent.kind=toy"])
    faulty = {"env.kwargs.gate": site.gate.url}
    site.gate.order = "go"
    mistaken = site.submit("rollyard/pipeline", overrides=config | {"sweep.steps": [3000, "x"]})
    asked = site.submit(
        "rollyard/pipeline", overrides=config | {"sweep": [{}, faulty]}, name="form"
    )
    site.await_state("form-s0", lambda state: True, "the checks to pass")
    site.gate.order = "raise"
    ending = site.ending_of(asked)
    assert ending["type"] == "FAILED" and "1 of the 2 runs of form" in ending["message"]
    assert "the floor gave way" in ending["message"]
    site.assert_same(site.command("show", "form", "--json")[0]["runs"][0], toy)
    assert site.ending_of(mistaken)["message"].startswith("In the sweep, with steps=x: steps:")


@pytest.mark.parametrize("name", ["near", "far"])
def test_the_cancel_button_stops_the_whole_group(site, name):
    process = start_held(site, name, *(["--detach"] if name == "far" else []))
    site.press_cancel(parent := parent_of(site, name))
    finish(process, 0 if name == "far" else 143)
    assert site.ending_of(parent)["type"] == "CANCELLED"
    site.assert_nothing_runs(name)
    shown = site.command("show", name, "--json")[0]
    assert {shown["status"], *(run["status"] for run in shown["runs"])} == {"cancelled"}
    if name == "far":
        site.gate.order = "go"
        retry = {"state": {"type": "SCHEDULED", "name": "AwaitingRetry"}, "force": True}
        site.post(f"flow_runs/{parent['id']}/set_state", retry)
        assert site.result_of(site.ending_of(parent))["status"] == "completed"


def test_a_killed_member_shows_as_crashed(site):
    process = start_held(site, "shot")
    state = pipelines.stored_run(site.store, "shot-s0").state
    psutil.Process(state.attempt.pid).send_signal(signal.SIGKILL)
    site.gate.order = "go"
    assert finish(process, 1)[0]["runs"][0]["error"] == "Its process ended: Killed."
    members = until(lambda: children_of(site, parent_of(site, "shot")), "its subflows")
    assert [site.ending_of(member)["type"] for member in members] == ["CRASHED", "COMPLETED"]
