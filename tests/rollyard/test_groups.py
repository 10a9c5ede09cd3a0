"""Groups from end to end. Their members are real processes."""

import contextlib
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

import rollyard
from rollyard.core.errors import Cancelled
from rollyard.infra.stores import open_store
from rollyard.tasks.groups.group import find_group
from rollyard.tasks.groups.group_summary import summarize_group
from tests.support.direct import SHARED_SERVER
from tests.support.pipelines import (
    ENVS,
    MLSH,
    PPO,
    TOY,
    WORLD,
    command,
    curve,
    finish,
    flip_a_bit,
    start,
    stored_run,
)
from tests.support.sites import is_alive, until

GATED = [*TOY, "env.id=tests.support.gated:GatedWalk", "sweep={seeds: 0-2, concurrency: 2}"]
pytestmark = pytest.mark.usefixtures("shared_server")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, unbroken):
    """Two seeds, of which the first had been run alone. Do not change it."""
    store = tmp_path_factory.mktemp("group")
    shutil.copytree(unbroken.uri, store / unbroken.run)
    return rollyard.run_group(*TOY, seeds=range(2), store=store)


@pytest.fixture
def copy(finished, store):
    shutil.copytree(Path(finished.runs[0].uri).parent, store)
    return finished


@pytest.fixture
def gate(tmp_path, monkeypatch):
    monkeypatch.setenv("GATE", str(tmp_path))
    (tmp_path / "hold").touch()
    return tmp_path / "hold"


def summary_of(store, name="g"):
    group = find_group(open_store(store), name)
    return group and summarize_group(group)


def statuses(summary):
    return [run.status for run in summary.runs]


def weights(summary):
    return [run.weights_sha256 for run in summary.runs]


def await_held(store):
    """Two members have a checkpoint, and the cap keeps the third waiting."""

    def held():
        summary = summary_of(store)
        return summary and [run.steps for run in summary.runs] == [400, 400, 0] and summary

    assert statuses(until(held, "two checkpoints")) == ["running", "running", "queued"]
    until(lambda: len(list(Path(os.environ["GATE"]).glob("held-*"))) == 2, "both to train on")


@contextlib.contextmanager
def once_held(store, gate, act):
    def watch():
        try:
            await_held(store)
            return act()
        except BaseException:
            gate.unlink()
            raise

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(watch)
        yield future
        future.result()


def assert_resumes(store, gate, finished):
    gate.unlink(missing_ok=True)
    resumed = rollyard.run_group(name="g", store=store)
    assert resumed.status == "completed" and all(run.exact for run in resumed.runs)
    assert weights(resumed)[:2] == weights(finished)


def test_a_member_is_the_run_that_its_config_gives_alone(finished, unbroken, run):
    first, second = finished.runs
    assert first.updated == unbroken.updated  # it was not run again
    alone = run("seed=1")
    assert (second.run, second.weights_sha256) == (alone.run, alone.weights_sha256)
    assert second.exact and curve(second.uri) == curve(alone.uri)
    [recipe] = finished.recipes
    assert recipe.mean_return == pytest.approx((unbroken.mean_return + alone.mean_return) / 2)
    page = Path(finished.report).read_text()
    assert first.run in page and second.run in page


@pytest.mark.parametrize(
    "agent",
    [
        pytest.param(PPO, id="ppo"),
        pytest.param(WORLD, id="dreamer", marks=pytest.mark.slow),
        pytest.param(MLSH, id="mlsh", marks=pytest.mark.slow),
        pytest.param([*PPO, "env.parallel=process"], id="subprocesses", marks=pytest.mark.slow),
        pytest.param([*PPO, "train.resources.ranks=2"], id="ranks", marks=pytest.mark.slow),
    ],
)
def test_a_forked_agent_ends_on_the_weights_that_it_would_alone(agent, store, tmp_path):
    shorter = [*agent, "steps=400"]
    group = rollyard.run_group(*shorter, seeds="5", store=store)
    assert weights(group) == [rollyard.run(*shorter, "seed=5", store=tmp_path).weights_sha256]


def test_more_seeds_and_steps_extend_a_group_and_no_seed_leaves(copy, store, unbroken, tmp_path):
    def written():
        return {path: path.stat().st_mtime_ns for path in store.rglob("*.*")}

    before = written()
    assert rollyard.run_group(*TOY, seeds="1", store=store).status == "completed"
    assert written() == before

    grown = rollyard.run_group(*TOY, "steps=1700", seeds="2", store=store)
    assert grown.group == copy.group
    assert [(run.seed, run.steps) for run in grown.runs] == [(0, 1700), (1, 1700), (2, 1700)]
    assert stored_run(store, grown.runs[0].run).state.extensions[0].at_step == 1300
    assert weights(grown)[0] == rollyard.run(*TOY, "steps=1700", store=tmp_path).weights_sha256
    assert grown.runs[2].run in Path(grown.report).read_text()


def test_commands_take_a_group_s_name(copy, store, tmp_path):
    def ask(*arguments, **options):
        return command(*arguments, cwd=tmp_path, ROLLYARD_STORE=store, **options)[0]

    names = [run.run for run in copy.runs]
    [listed] = ask("list", "--json")["groups"]
    assert (listed["group"], listed["status"], listed["runs"]) == (copy.group, "completed", names)
    (tmp_path / "all.yaml").write_text(ask("check", *TOY, "--seeds", "2"))
    checked = ask("check", "all.yaml", "--json")
    assert [run["would"] for run in checked["runs"]] == ["report", "report", "start"]

    shutil.rmtree(store / names[0])
    flip_a_bit(min(store.glob(f"{names[1]}/snapshots/*/weights*")))
    shown = ask("show", copy.group)
    assert "failed; 1 of 2 runs have completed" in shown and f"{names[0]}: Its run was" in shown
    assert len(ask("verify", copy.group, "--json", status=1)["problems"]) == 2


def test_a_run_and_a_group_are_never_taken_for_each_other(copy, store):
    with pytest.raises(rollyard.InputError, match="is the name of a group"):
        rollyard.run(*TOY, name=copy.group, store=store)
    with pytest.raises(rollyard.InputError, match="is the name of a single run"):
        rollyard.run_group(*TOY, seeds="0", name=copy.runs[0].run, store=store)
    with pytest.raises(rollyard.InputError, match=r"is a group\. Name one of its runs"):
        rollyard.load_policy(copy.group, store=store)
    with pytest.raises(rollyard.InputError, match=r"Call rollyard\.run_group"):
        rollyard.run(*TOY, "sweep.seeds=0", store=store)
    with pytest.raises(rollyard.InputError, match="A group needs `seeds`"):
        rollyard.run_group(*TOY, store=store)


def test_members_that_fail_or_die_are_named_and_the_others_finish(store, gate, finished):
    gate.rename(gate.with_name("fail"))
    sets = [{"env.id": "tests.support.gated:GatedWalk"}, {"env.id": "Registered-v0"}]
    dying = {"env": {"id": f"{ENVS}:Faulty", "kwargs": {"fault": "die"}}}
    gym.register("Registered-v0", f"{ENVS}:Walk")  # only in this process, as a script would
    try:
        with pytest.raises(rollyard.GroupFailed, match="2 of the 3 runs of g did not") as raised:
            rollyard.run_group(*TOY[1:], {"sweep": [dying, *sets]}, name="g", store=store)
        summary = raised.value.summary
        assert summary.status == "failed" and statuses(summary) == ["failed", "failed", "completed"]
        assert "exit code 7" in str(raised.value) and "the gate fell" in str(raised.value)
        assert [recipe.completed for recipe in summary.recipes] == [0, 0, 1]
        assert "the gate fell" in Path(summary.report).read_text()

        gate.with_name("fail").unlink()
        mended = rollyard.run_group({"sweep": sets}, name="g", store=store)
    finally:
        del gym.registry["Registered-v0"]
    assert weights(mended) == [weights(finished)[0]] * 2
    assert mended.runs[1].updated == summary.runs[2].updated


def test_kill_9_leaves_no_process_and_the_group_resumes(store, gate, finished, monkeypatch):
    monkeypatch.delenv(SHARED_SERVER)
    process = start("run", *GATED, "--name", "g", "--store", store)
    try:
        await_held(store)
        family = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
    # One Prefect server, the fork server, and two members with the shells that explain a crash.
    assert len(family) == 1 + 1 + 2 + 2
    finish(process, -9)
    until(lambda: not any(is_alive(child.pid) for child in family), "its processes to end")
    killed = summary_of(store)
    assert (killed.status, killed.runs[2].status) == ("interrupted", "interrupted")
    assert_resumes(store, gate, finished)


def test_ctrl_c_saves_every_member_and_starts_no_other(store, gate):
    with (
        once_held(store, gate, lambda: os.kill(os.getpid(), signal.SIGINT)),
        pytest.raises(rollyard.Interrupted, match="SIGINT"),
    ):
        rollyard.run_group(*GATED, name="g", store=store)
    stopped = summary_of(store)
    assert {stopped.status, *statuses(stopped)} == {"interrupted"}
    assert [run.error for run in stopped.runs] == ["Stopped by SIGINT."] * 3
    assert [run.steps > 400 for run in stopped.runs] == [True, True, False]
    assert stopped.runs[2].steps == 0 and stopped.report is None


@pytest.mark.parametrize("look_seconds", [pytest.param(0.1, marks=pytest.mark.integration), 3600])
def test_cancel_stops_the_members_at_work_and_those_that_wait(
    store, gate, monkeypatch, look_seconds
):
    """Either the parent sees it first, or the members do."""
    monkeypatch.setattr("rollyard.flows.groups.flow._POLL_SECONDS", look_seconds)
    with (
        once_held(store, gate, lambda: command("cancel", "g", "--store", store, "--json")) as told,
        pytest.raises(Cancelled),
    ):
        rollyard.run_group(*GATED, name="g", store=store)
    result, errors = told.result()
    assert {result["status"], *(run["status"] for run in result["runs"])} == {"cancelled"}
    assert result["runs"][2]["steps"] == 0 and "not confirmed" not in errors


@pytest.mark.integration
def test_a_cancel_also_holds_for_members_that_a_sigterm_reached_first(store, gate):
    process = start("run", *GATED, "--name", "g", "--store", store, "--json")
    await_held(store)
    process.terminate()
    finish(process, 143)
    result, _ = command("cancel", "g", "--store", store, "--json")
    assert {result["status"], *(run["status"] for run in result["runs"])} == {"cancelled"}


@pytest.mark.integration
@pytest.mark.parametrize(
    ("any_store", "to_all"), [("directory", True), ("s3", False)], indirect=["any_store"]
)
def test_sigterm_saves_and_says_how_to_go_on(any_store, gate, finished, to_all):
    process = start("run", *GATED, "--name", "g", "--store", any_store, "--json")
    await_held(any_store)
    parent = psutil.Process(process.pid)
    for victim in [parent, *(parent.children(recursive=True) if to_all else [])]:
        victim.terminate()
    result, errors = finish(process, 143)
    assert {result["status"], *(run["status"] for run in result["runs"])} == {"interrupted"}
    assert "0 of 3 runs of g have completed. Run the same command again to resume." in errors
    assert "Traceback" not in errors
    assert_resumes(any_store, gate, finished)


@pytest.mark.integration
def test_cancelling_one_member_leaves_the_others_and_gives_exit_1(store, gate, finished):
    process = start("run", *GATED, "--name", "g", "--store", store)
    await_held(store)
    for name in ("g-s0", "g-s2"):
        assert "not confirmed" not in command("cancel", name, "--store", store)[1]
    gate.unlink()
    output, errors = finish(process, 1)
    assert "1 of 3 runs have completed" in output and "g-s2: The run was cancelled." in errors
    assert statuses(summary_of(store)) == ["cancelled", "completed", "cancelled"]
    assert_resumes(store, gate, finished)


@pytest.mark.integration
def test_a_second_command_takes_the_group_over(store, gate, finished):
    older = start("run", *GATED, "--name", "g", "--store", store)
    await_held(store)
    newer = start("run", *GATED, "--name", "g", "--store", store, "--json")
    assert "has taken g over" in finish(older, 1)[1]
    gate.unlink()
    assert [run["weights_sha256"] for run in finish(newer)[0]["runs"][:2]] == weights(finished)


@pytest.mark.integration
def test_an_edit_does_not_reach_the_members_that_wait(store, gate, tmp_path, monkeypatch):
    source = tmp_path / "edited.py"
    source.write_text("from tests.support.gated import GatedWalk\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = [*GATED, "env.id=edited:GatedWalk"]

    def edit():
        source.write_text(source.read_text() + "GatedWalk.scale = 2\n")
        gate.unlink()

    with once_held(store, gate, edit), pytest.raises(rollyard.GroupFailed, match=r"edited\.py"):
        rollyard.run_group(*config, name="g", store=store)
    assert statuses(summary_of(store)) == ["completed", "completed", "failed"]
    accepted = rollyard.run_group(*config, name="g", store=store, accept_changes=True)
    assert accepted.status == "completed"


@pytest.mark.integration
def test_fresh_keeps_the_old_group_and_takes_none_of_its_runs(store):
    old = rollyard.run_group(*TOY, seeds="0-1", name="g", store=store)
    with pytest.raises(rollyard.InputError, match="n_steps was 16 and is now 8"):
        rollyard.run_group("agent.n_steps=8", name="g", store=store)
    rollyard.run_group(*TOY, "agent.n_steps=8", seeds="0", name="g", store=store, fresh=True)
    new = rollyard.run_group(seeds="1", name="g", store=store)
    assert [Path(run.uri).name for run in new.runs] == ["g-s0~2", "g-s1~2"]
    kept = summary_of(store, "g~1")
    assert [run.run for run in kept.runs] == ["g-s0~1", "g-s1~1"]
    assert weights(kept) == weights(old) != weights(new)


@pytest.mark.integration
def test_a_wider_grid_trains_only_what_is_new_and_local_ignores_pools(store):
    options = {"store": store, "local": True}
    config = [*TOY, "train.pool=nowhere"]
    with pytest.raises(rollyard.InputError, match="needs a Prefect server"):
        rollyard.run_group(*config, "sweep.agent.n_steps=[4, 8]", store=store)
    assert list(store.iterdir()) == []
    narrow = rollyard.run_group(*config, "sweep.agent.n_steps=[4, 8]", **options)
    wide = rollyard.run_group(*config, "sweep.agent.n_steps=[4, 8, 12]", **options)
    assert wide.runs[:2] == narrow.runs and len(set(weights(wide))) == 3
