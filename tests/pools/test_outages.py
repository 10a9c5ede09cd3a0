"""Prefect's server goes away in mid-run. These tests have an installation of their own."""

import shutil

import pytest

from tests.support.pipelines import finish, stored_run
from tests.support.sites import Site, is_alive, until

pytestmark = pytest.mark.slow
APART = (
    "agent.kind=toy",
    "train.pool=process",
    "evaluate.pool=process",
    "evaluate.resources.cpus=1",
    "jobs.silence_seconds=20",
)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("outages"), "127.0.0.1").running() as site:
        site.settings = ["pools.process={}"]
        site.deploy()
        site.start_worker("process")
        site.await_workers("process")
        yield site


@pytest.fixture
def site(own, monkeypatch):
    own.enter(monkeypatch)
    return own


def trainers(state):
    return [job.attempt.id for job in state.jobs if job.attempt]


def start_both(site, name):
    parent, _ = site.start_held(name, *APART)
    return parent, site.await_state(name, lambda state: len(trainers(state)) == 2, "both jobs")


def test_training_outlives_a_restart_of_the_server(site, toy):
    parent, before = start_both(site, "restart")
    site.server.stop()
    for _ in range(15):  # checkpoints, while the server is away
        last = stored_run(site.store, "restart").state.checkpoints
        site.await_state("restart", lambda now, last=last: now.checkpoints != last, "a checkpoint")
    site.server.start()
    site.gate.order = "go"
    summary, errors = finish(parent)
    site.assert_same(summary, toy)
    assert "server does not answer" in errors and "Traceback" not in errors
    assert trainers(stored_run(site.store, "restart").state) == trainers(before)
    site.assert_nothing_runs("restart")
    assert {run["state_type"] for run in site.flow_runs("restart")} == {"COMPLETED"}


@pytest.mark.parametrize("jobs", ["survive", "die"])
def test_a_lost_database_loses_no_work(site, toy, jobs):
    name = f"lost-{jobs}"
    parent, before = start_both(site, name)
    parent.kill()
    site.server.stop()
    if jobs == "die":
        site.stop_worker("process")
    else:
        site.workers.pop("process").kill()
    for file in site.server.folder.iterdir():
        shutil.rmtree(file) if file.is_dir() else file.unlink()
    site.server.start()
    assert {change["outcome"] for change in site.deploy() if change["kind"] != "code"} == {
        "created"
    }
    site.start_worker("process")

    parent = site.start(
        "run",
        *site.corridor(
            name,
            *APART,
        ),
        "--json",
    )
    site.await_state(name, lambda now: now.attempt.id != before.attempt.id, "the second parent")
    site.gate.order = "go"
    summary, errors = finish(parent)
    site.assert_same(summary, toy)
    assert ("Resuming from step" in errors) == (jobs == "die")
    site.assert_nothing_runs(name)
    until(lambda: not any(is_alive(attempt.pid) for attempt in before.attempts), "the first jobs")


def test_the_automation_marks_a_dead_parent_as_crashed_and_spares_its_live_job(site):
    parent, _ = site.start_held("zombie", "agent.kind=toy", "train.pool=process", "steps=9000")
    parent.kill()
    dead, live = site.flow_runs("zombie")
    ending = site.ending_of(dead)
    assert ending["type"] == "CRASHED" and "No heartbeat" in ending["message"]
    assert site.flow_runs("zombie")[1]["state_type"] == "RUNNING"
    site.command("cancel", "zombie")
    assert site.ending_of(live)["type"] == "CANCELLED"
