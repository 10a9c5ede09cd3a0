"""Real processes, real signals."""

import os
import random
import signal
import subprocess
import sys

import psutil
import pytest

import rollyard
from rollyard.tasks.runs.verification import verify
from tests.support.pipelines import PPO, TOY, WORLD, command, curve, finish, start, stored_run

pytestmark = pytest.mark.integration

ROUND, REPLAY = 400, 4 * 30


@pytest.fixture(scope="module")
def unbroken_ppo(tmp_path_factory):
    return rollyard.run(*PPO, store=tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize(
    "any_store", [pytest.param("directory", marks=pytest.mark.slow), "s3"], indirect=True
)
def test_kill_9_costs_at_most_one_interval_and_changes_no_bit(any_store, tmp_path, unbroken_ppo):
    rng, meter = random.Random(any_store[:3]), tmp_path / "meter"
    arguments = ("run", *PPO, "--store", any_store, "--json")
    faults = [
        f"step@{rng.randrange(450, 750)}",
        f"{rng.choice(['state.safetensors', 'manifest.json'])}@1",  # half way through a checkpoint
        f"step@{rng.randrange(550, 750)}",
    ]
    for fault in [*faults, None]:
        saved = (
            stored_run(any_store, unbroken_ppo.run).newest_checkpoint().step
            if meter.exists()
            else 0
        )
        meter.write_bytes(b"")
        killing = {"fault": f"SIGKILL@{fault}", "status": -9} if fault else {}
        result, _ = command(*arguments, METER_FILE=meter, **killing)
        now = stored_run(any_store, unbroken_ppo.run).newest_checkpoint().step
        assert 0 < meter.stat().st_size - (now - saved) <= (ROUND if fault else 0) + REPLAY
    assert saved >= 800
    assert result["exact"] and result["weights_sha256"] == unbroken_ppo.weights_sha256
    assert result["mean_return"] == unbroken_ppo.mean_return
    assert curve(result["uri"]) == curve(unbroken_ppo.uri)
    assert verify(stored_run(any_store, result["run"])).problems == []


def test_a_killed_world_model_comes_back_with_its_replay(store, tmp_path):
    whole = rollyard.run(*WORLD, store=tmp_path / "whole")
    arguments = ("run", *WORLD, "--store", store, "--json")
    # Between a chunk of the replay and the checkpoint that would have named it.
    _, errors = command(*arguments, fault="SIGKILL@state.safetensors@3", status=-9, under=())
    assert "oneDNN" not in errors
    assert stored_run(store, whole.run).newest_checkpoint().step == 800
    resumed = rollyard.run(*WORLD, store=store)
    assert resumed.exact and resumed.weights_sha256 == whole.weights_sha256
    assert curve(resumed.uri) == curve(whole.uri)
    assert verify(stored_run(store, whole.run)).problems == []


def test_ppo_does_not_depend_on_where_rounds_and_checkpoints_fall(store, unbroken_ppo):
    other = rollyard.run(*PPO, "evaluate.every=333", "train.checkpoint_seconds=1e-4", store=store)
    assert other.weights_sha256 == unbroken_ppo.weights_sha256
    assert rollyard.run(*PPO, "seed=1", store=store).weights_sha256 != other.weights_sha256


def test_timed_checkpoints_bound_the_loss_within_a_round(run, store, meter, unbroken):
    often = ("train.checkpoint_seconds=1e-9", "evaluate.every=1300")
    arguments = ("run", *TOY, *often, "--store", store)
    command(*arguments, fault="SIGKILL@step@708", status=-9)
    assert command("show", unbroken.run, "--store", store, "--json")[0]["status"] == "interrupted"
    assert run("evaluate.every=1300").weights_sha256 == unbroken.weights_sha256
    assert meter.steps <= 1300 - 700 + 4 + REPLAY


@pytest.mark.parametrize(
    ("number", "parallel", "moment"),
    [(signal.SIGINT, "none", "step@608"), (signal.SIGTERM, "process", "_evaluation.jsonl@1")],
)
def test_a_signal_saves_and_says_how_to_go_on(run, store, unbroken, number, parallel, moment):
    arguments = ("run", *TOY, f"env.parallel={parallel}", "--store", store, "--json")
    fault = f"{number.name}@{moment}"
    result, errors = command(*arguments, fault=fault, status=128 + number, prefect=True)
    step = 600 if parallel == "none" else 400
    assert (result["status"], result["steps"]) == ("interrupted", step)
    assert f"saved at step {step}. Run the same command again to resume." in errors
    assert "Traceback" not in errors
    assert run().weights_sha256 == unbroken.weights_sha256


SIGNALLED = """
import atexit, signal
from rollyard.cli.app import app, main

def terminate():
    signal.raise_signal(signal.SIGTERM)

def terminate_in_an_import():
    try:
        terminate()
    except Exception as error:
        raise ImportError("as a library would say it") from error
"""


@pytest.mark.parametrize(
    ("moment", "status", "said"),
    [
        ("app.callback()(terminate)", 143, "Stopped by SIGTERM.\n"),
        ("app.callback()(terminate_in_an_import)", 143, "Stopped by SIGTERM.\n"),
        ("atexit.register(terminate)", -15, ""),
    ],
)
def test_a_signal_before_or_after_the_work_is_no_traceback(moment, status, said):
    program = [sys.executable, "-c", f"{SIGNALLED}\n{moment}\nmain()", "presets"]
    done = subprocess.run(program, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (status, said)


def test_a_killed_run_leaves_no_process_behind(store):
    process = start(
        *("run", *TOY, "env={parallel: process, processes: 2}", "--store", store),
        fault="SIGSTOP@checkpoints@1",
        prefect=True,
    )
    os.waitpid(process.pid, os.WUNTRACED)
    children = psutil.Process(process.pid).children()
    assert len(children) == 1 + 2  # Prefect's server, and the environments
    process.kill()
    finish(process, -9)  # their standard error is the same pipe, which closes with the last of them
    _, alive = psutil.wait_procs(children, timeout=5)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


@pytest.mark.slow
def test_five_runs_at_once_under_one_new_home_all_finish(tmp_path, monkeypatch, unbroken):
    monkeypatch.delenv("PREFECT_HOME")
    started = [
        start("run", *TOY, f"seed={n}", "--json", cwd=tmp_path, HOME=tmp_path, prefect=True)
        for n in range(5)
    ]
    results = [finish(process)[0] for process in started]
    assert [result["status"] for result in results] == ["completed"] * 5
    assert len({result["weights_sha256"] for result in results}) == 5
    assert results[0]["weights_sha256"] == unbroken.weights_sha256


def test_two_processes_on_one_run_never_mix_their_work(any_store, unbroken):
    arguments = ("run", *TOY, "--store", any_store, "--json")
    older = start(*arguments, fault="SIGSTOP@step@600")
    os.waitpid(older.pid, os.WUNTRACED)
    result, _ = command(*arguments)
    older.send_signal(signal.SIGCONT)
    assert "has taken" in finish(older, 1)[1]
    assert result["weights_sha256"] == unbroken.weights_sha256
    assert curve(result["uri"]) == curve(unbroken.uri)
    stored = stored_run(any_store, result["run"])
    assert stored.state.status == "completed" and verify(stored).problems == []
