import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

from rollyard.core.errors import Interrupted
from rollyard.envs.factory import Factory
from rollyard.envs.vec_env import open_vec_env
from rollyard.tasks.jobs import signals
from rollyard.tasks.jobs.watchdog import Watchdog
from tests.support import forking
from tests.support.jobs import claimed, work
from tests.support.pipelines import ROOT, TOY, command, config_of, stored_run

PLACES = ["env.parallel=none", "env.parallel=thread", "env.parallel=process"]
PLACES += [f"env.python={sys.executable}"]


def reset_in_a_job(name, place):
    env = config_of(*TOY, f"env.id=tests.support.forking:{name}", place).env
    with signals.deferred(), Watchdog(60, "It"), open_vec_env(Factory.of(env), 1) as envs:
        return [envs.reset([seed])["observation"][0].tolist() for seed in range(3)]


@pytest.mark.parametrize("place", PLACES, ids=lambda place: place.partition("/")[0])
def test_a_forked_child_dies_of_a_signal_that_is_sent_at_once(place):
    assert reset_in_a_job("Signalling", place) == [[0]] * 3


@pytest.mark.parametrize("place", PLACES, ids=lambda place: place.partition("/")[0])
def test_a_forked_child_that_exits_does_not_go_on_as_the_run(place):
    assert reset_in_a_job("Exiting", place) == [[0]] * 3


def test_a_forked_child_keeps_a_handler_of_the_users_own():
    previous = signal.signal(signal.SIGUSR1, lambda *_: os._exit(5))
    try:
        with signals.deferred():
            assert forking.status_of_a_fork(lambda: signal.raise_signal(signal.SIGUSR1)) == 5
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_an_environment_that_terminates_its_children_trains(store):
    """In a new process, since each of its many forks would copy the tests' large one."""
    env = "env.id=tests.support.forking:Signalling", "steps=200", "env.count=1"
    summary, _ = command("run", *TOY, *env, "--store", store, "--json", under=())
    assert (summary["status"], summary["mean_return"]) == ("completed", 50)


@pytest.mark.parametrize(
    ("then", "status", "message"),
    [("go on", 0, ""), ("raise", 1, "diverged"), ("stall", 1, "made no progress for 3 s")],
)
def test_children_that_are_left_running_end_with_the_command(store, then, status, message):
    """The command's output is read to its end, which comes only when the children have gone."""
    env = ["env.id=tests.support.forking:Littering", f"env.kwargs.then={then}"]
    stall = ["stall_seconds=3"] if then == "stall" else []
    _, errors = command("check", *TOY, *env, *stall, "--store", store, status=status)
    assert message in errors


def test_a_thread_that_is_left_running_does_not_keep_the_command_from_ending(store):
    script = "from rollyard.cli.app import main; from rollyard.tasks.jobs import watchdog; "
    script += "watchdog._THREADS_SECONDS = 0.1; main()"
    config = ["env.id=tests.support.forking:Threaded", "agent.kind=ppo", "steps=5000"]
    check = ["check", *config, "--store", store, "--json"]
    ended = subprocess.run(
        [sys.executable, "-c", script, *check], cwd=ROOT, capture_output=True, timeout=200
    )
    assert ended.returncode == 0 and json.loads(ended.stdout)
    assert b"left running: reader" in ended.stderr


def write_late(path):
    time.sleep(0.5)
    path.write_text("finished")


def program_with_children_of_its_own(folder):
    multiprocessing.Process(target=write_late, args=[folder / "before"]).start()
    with signals.deferred():
        multiprocessing.Process(target=time.sleep, args=[600]).start()
    multiprocessing.Process(target=write_late, args=[folder / "after"]).start()


def test_a_programs_other_children_are_left_to_finish(tmp_path):
    script = f"import pathlib, {__name__} as t; t.program_with_children_of_its_own"
    script += f"(pathlib.Path({str(tmp_path)!r}))"
    paths = f"import sys; sys.path[:0] = {[str(ROOT), str(ROOT / 'tests/envs')]}; "
    subprocess.run([sys.executable, "-c", paths + script], check=True, timeout=200)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["after", "before"]


def test_an_environment_that_fails_of_ctrl_c_leaves_the_run_interrupted(store, monkeypatch):
    handle = claimed(store, "env.id=tests.support.forking:Stopped")
    monkeypatch.setattr(forking.Stopped, "armed", True)
    with pytest.raises(Interrupted):
        work(handle)
    assert stored_run(store, handle["run"]).state.status == "interrupted"
