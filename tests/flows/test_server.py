"""Prefect's server as Rollyard starts it: its database under load, and its schedules."""

import asyncio
import collections
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from tests.support.sites import deploy_here


def test_requests_that_write_at_the_same_time_all_succeed(http):
    flow = http.post("flows/", json={"name": uuid.uuid4().hex}).json()
    deployment = http.post("deployments/", json={"name": "busy", "flow_id": flow["id"]}).json()

    def submit(_):
        return http.post(f"deployments/{deployment['id']}/create_flow_run", json={}).status_code

    with ThreadPoolExecutor(20) as clients:
        assert collections.Counter(clients.map(submit, range(60))) == {201: 60}


def test_a_transaction_may_read_and_write_through_sessions_of_its_own(tmp_path):
    """As Prefect's rules for concurrency limits do."""
    from rollyard.flows.database import _SerializedSqlite

    config = _SerializedSqlite(f"sqlite+aiosqlite:///{tmp_path}/prefect.db")

    async def nested():
        engine = await config.engine()
        outer, inner, reader = [await config.session(engine) for _ in range(3)]
        await reader.execute(text("CREATE TABLE runs (name TEXT)"))
        await reader.close()
        async with outer, config.begin_transaction(outer):
            await outer.execute(text("INSERT INTO runs VALUES ('outer')"))
            async with reader:
                assert await reader.scalar(text("SELECT count(*) FROM runs")) == 0
            async with inner, config.begin_transaction(inner):
                await inner.execute(text("INSERT INTO runs VALUES ('inner')"))
        async with reader:
            return list(await reader.scalars(text("SELECT name FROM runs")))

    assert asyncio.run(nested()) == ["outer", "inner"]


@pytest.fixture
def nightly(http, store):
    """Deploys with these settings, and returns the nightly deployment."""

    def deployed(*given):
        deploy_here(store, "deployments=nightly", *given)
        found = http.get("deployments/name/rollyard/nightly").json()
        return found | {"active": found["schedules"][0]["active"]}

    return deployed


def leave_on_as_older_releases_did(http, deployment, **parameters):
    kept = {key: deployment["parameters"][key] for key in ("store", "code")}
    path = f"deployments/{deployment['id']}"
    older = {"version": "older", "parameters": kept | parameters}
    http.patch(path, json=older).raise_for_status()
    [schedule] = deployment["schedules"]
    http.patch(f"{path}/schedules/{schedule['id']}", json={"active": True}).raise_for_status()


def test_nightly_starts_with_its_first_config_and_then_keeps_its_switch(nightly):
    steps = [(), ("nightly.config=pendulum",), (), ("nightly.active=false",)]
    steps += [("nightly.config=acrobot",)]
    assert [nightly(*step)["active"] for step in steps] == [False, True, True, False, False]


def test_a_nightly_example_that_was_left_on_is_switched_off_with_its_late_firings(nightly, http):
    deployment = nightly()
    leave_on_as_older_releases_did(http, deployment, preset="cartpole")
    late = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2020-01-01T02:00:00Z"}}
    own = http.post(f"deployments/{deployment['id']}/create_flow_run", json={"state": late}).json()
    http.post(
        f"deployments/{deployment['id']}/schedule",
        json={
            "min_runs": 1,
            "max_runs": 1,
            "start_time": "2020-01-01T00:00:00Z",
            "end_time": "2020-01-02T00:00:00Z",
        },
    ).raise_for_status()
    only = {"flow_runs": {"deployment_id": {"any_": [deployment["id"]]}}}
    assert len(http.post("flow_runs/filter", json=only).json()) == 2

    assert not nightly()["active"]
    assert [run["id"] for run in http.post("flow_runs/filter", json=only).json()] == [own["id"]]
    assert nightly("nightly.active=true")["active"] and nightly()["active"]


def test_a_nightly_that_an_older_release_was_told_to_train_stays_on(nightly, http):
    config = {"env": {"id": "Pendulum-v1"}}
    leave_on_as_older_releases_did(http, nightly(), preset="none", overrides=config)
    found = nightly()
    assert found["active"] and found["parameters"]["overrides"] == config


def test_deploy_makes_what_is_asked_for_and_keeps_the_rest_up_to_date(http, store, tmp_path):
    def holdings(*settings, store=store):
        deploy_here(store, *settings)
        kinds = ("work_pools", "deployments")
        return [{found["name"] for found in http.post(f"{kind}/filter").json()} for kind in kinds]

    assert holdings("deployments=[]", "pools.gpu.type=kubernetes") == [{"gpu"}, {"gpu"}]
    assert holdings() == [{"gpu", "rollyard"}, {"gpu", "pipeline"}]
    assert holdings("nightly.config=cartpole", "deployments=evaluate", "pools.process={}") == [
        {"gpu", "rollyard", "process"},
        {"gpu", "process", "pipeline", "nightly", "evaluate"},
    ]
    holdings(store=tmp_path / "moved")
    evaluate = http.get("deployments/name/rollyard/evaluate").json()
    assert evaluate["parameters"]["store"] == str(tmp_path / "moved")
