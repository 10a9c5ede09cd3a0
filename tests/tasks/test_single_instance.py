"""A simulator that allows one instance runs, and gives what it would without that limit."""

import signal
from pathlib import Path

import pytest

import rollyard
from rollyard import InputError
from rollyard.api.training import plan_run
from rollyard.flows.groups import member_queue
from rollyard.infra.stores import open_store
from tests.support.pipelines import TOY, command, curve

SMALL = ("env.count=1", "steps=400", "evaluate.every=110")


@pytest.fixture(autouse=True)
def licence(tmp_path, monkeypatch):
    (tmp_path / "licence").mkdir()
    monkeypatch.setenv("LICENCE_FOLDER", str(tmp_path / "licence"))


@pytest.fixture(scope="module")
def unlimited(tmp_path_factory):
    return rollyard.run(*TOY, *SMALL, store=tmp_path_factory.mktemp("unlimited"))


@pytest.mark.parametrize(
    "keys",
    [
        ["env.id=tests.support.licensed:Walk", "rollout.videos=1"],
        ["env.id=tests.support.licensed:Walk", "env.kwargs.at_reset=true", "env.parallel=thread"],
        ["env.id=tests.support.licensed:SavingWalk"],
    ],
    ids=["replay", "taken at reset", "set_state"],
)
def test_all_steps_run_and_a_resume_is_exact(run, meter, unlimited, keys):
    meter.hooks[330] = lambda: signal.raise_signal(signal.SIGTERM)
    with pytest.raises(rollyard.Interrupted):
        run(*SMALL, *keys)
    summary = run(*SMALL, *keys)
    assert summary.exact and summary.weights_sha256 == unlimited.weights_sha256
    assert summary.mean_return == unlimited.mean_return
    assert curve(summary.uri) == curve(unlimited.uri)
    assert len(list(Path(summary.uri).glob("**/*.mp4"))) == ("rollout.videos=1" in keys)
    assert run(*SMALL, *keys) == summary


def test_a_batched_simulator_keeps_its_count(run):
    free, limited = (
        run("env.id=tests.support.licensed:cart_poles", f"env.kwargs.is_limited={is_limited}")
        for is_limited in (False, True)
    )
    assert limited.exact and limited.weights_sha256 == free.weights_sha256


def test_the_commands_need_no_second_instance(run, store):
    keys = *SMALL, "env.id=tests.support.licensed:Walk"
    command("check", *TOY, *keys, "--store", store)
    summary = run(*keys, name="mine")
    scored, _ = command("evaluate", "mine", "--store", store, "--json")
    assert scored["mean_return"] == summary.mean_return


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["env.count=4"], "one instance at a time. Set env.count=1.*the licence is in use"),
        (["evaluate.pool=other"], "the same pool and resources"),
        (["env.count=2", "env.single_instance=true"], "env.single_instance: .* Set env.count=1"),
        (["env.kwargs.is_released=false"], r"cannot be built again. Release .* in close\(\)"),
        (["env.id=tests.support.licensed:ForgetfulWalk"], "After set_state, the environment goes"),
    ],
)
def test_what_cannot_work_is_refused(run, store, keys, message):
    with pytest.raises(InputError, match=message):
        run(*SMALL, "env.id=tests.support.licensed:Walk", *keys)
    assert not store.exists()


def test_a_group_runs_one_member_at_a_time(store, monkeypatch):
    monkeypatch.setattr(member_queue, "usable_cores", lambda: 2)
    plan = plan_run(
        [*TOY, *SMALL, "env.id=tests.support.licensed:Walk"], None, open_store(store), False, False
    )
    assert member_queue._default_concurrency([plan.config], local=False) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("shared_server")
def test_the_members_of_a_group_take_turns(store, unlimited, monkeypatch, caplog):
    monkeypatch.setattr(member_queue, "usable_cores", lambda: 2)
    caplog.set_level("INFO", "rollyard")
    keys = *TOY, *SMALL, "env.id=tests.support.licensed:Walk"
    group = rollyard.run_group(*keys, seeds=range(2), store=store)
    assert "2 of 2 runs are to do, 1 at a time" in caplog.text
    assert group.runs[0].weights_sha256 == unlimited.weights_sha256
