"""Simulators that crash, and several environments in each subprocess."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.errors import EnvError
from rollyard.core.seeds import Purpose, episode_seed, purpose_of
from rollyard.envs import recorded_episodes
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.vec_env import RESTARTED, open_vec_env
from rollyard.envs.vec_env.process_sharing import can_share_a_process
from tests.support.pipelines import ROOT, collecting, command_variables, curve, stored_run

SHARING = "tests.support.sharing"
CRASHING = "tests.support.crashing:Crashing"
PROCESS = {"parallel": "process"}


@pytest.fixture(autouse=True)
def in_the_repository(monkeypatch):
    monkeypatch.chdir(ROOT)


def opened(count, **keys):
    return open_vec_env(Factory.of(EnvConfig(**keys)), count)


def cut_off(segment):
    """Where a `Ladder`'s episode was dropped, after a check that every row is a transition."""
    seen = segment["observation"]
    age, top = seen["observation.age"], seen["observation.rest.0"]
    np.testing.assert_equal(segment["next_observation"], seen | {"observation.age": age + 1})
    np.testing.assert_equal(segment["reward"], age + 1 + segment["action"][..., 0])
    np.testing.assert_equal(segment["terminated"], age + 1 == top)
    np.testing.assert_equal(segment["first"], age == 0)
    assert np.all(segment["first"][1:] | (np.diff(age, axis=0) == 1))
    return segment["first"][1:] & ~segment["terminated"][:-1]


@pytest.mark.parametrize(
    ("how", "kind", "lost", "shown"),
    [
        ("segfault", PROCESS | {"processes": 2}, [0, 2], "Segmentation fault"),
        ("sys.exit", PROCESS | {"processes": 2}, [0, 2], "SystemExit: 7"),
        ("os._exit", {"python": sys.executable}, [0], ""),
    ],
)
def test_a_crash_drops_the_episodes_of_its_process_and_no_others(how, kind, lost, shown, capfd):
    kwargs = {"how": how, "seed": episode_seed(0, Purpose.TRAIN, 0, 0)}
    with collecting(3, id=CRASHING, kwargs=kwargs, **kind) as (collector, collect):
        segment = collect(20)
        assert collector.state()["lanes"][0]["restarts"] == 1
    assert np.argwhere(cut_off(segment)).tolist() == [[0, index] for index in lost]
    assert collector.dropped == len(lost) and collector.step == 60
    outcomes = collector.take_outcomes()
    assert collector.episodes == len(outcomes) == segment["terminated"].sum()
    assert kwargs["seed"] not in [outcome["seed"] for outcome in outcomes]
    errors = capfd.readouterr().err
    assert shown in errors and (not shown or 'crashing.py", line' in errors)


def test_a_batched_simulator_is_restarted_whole_and_is_otherwise_as_in_this_process():
    keys = {"id": "tests.support.batched:Ladders", "kwargs": {"limit": 50}}
    with collecting(3, **keys) as (_, collect):
        expected = collect(4)
    keys["kwargs"]["fault"] = "die"
    with collecting(3, **keys, **PROCESS) as (collector, collect):
        np.testing.assert_equal(collect(4), expected)
        assert cut_off(collect(20)).any() and collector.dropped == 3


def test_restarts_end_at_their_limit():
    keys = {"kwargs": {"every": 3}, "max_restarts": 1, **PROCESS}
    message = r"exit code 7\. It has been restarted 1 times \(env.max_restarts\)"
    with collecting(1, id=CRASHING, **keys) as (_, collect), pytest.raises(EnvError, match=message):
        collect(10)


def test_an_episode_is_played_again_after_a_crash_and_marked_if_it_keeps_crashing():
    def played(specs, on_crash, **keys):
        with opened(1, id=CRASHING, **keys) as envs:
            player = Player(RandomPolicy(envs.spaces), envs.spaces, False, 9, True)
            return list(replace(player, on_crash=on_crash).play(envs, specs))

    specs = [EpisodeSpec(4), EpisodeSpec(8), EpisodeSpec(5)]
    expected = played(specs, "fail")
    frames = sum(episode["outcome"]["frames"] for episode in expected[:2])
    *repeated, replaced = played(specs, "replace", kwargs={"every": frames, "seed": 5}, **PROCESS)
    np.testing.assert_equal(repeated, expected[:2])
    seed = replaced["outcome"]["seed"]
    assert seed != 5 and purpose_of(seed) == purpose_of(5) and replaced["steps"]["terminated"][-1]
    assert replaced["crashed"] == 5
    with pytest.raises(EnvError, match=r"seed 5 keeps crashing the simulator.*exit code 7"):
        played(specs[2:], "fail", kwargs={"seed": 5}, **PROCESS)


def test_a_recording_ends_before_a_crash():
    with opened(1, id=CRASHING, kwargs={"seed": 5}, **PROCESS) as envs:
        episode = recorded_episodes.record(envs, RandomPolicy(envs.spaces), 5, None, lambda: True)
        assert len(episode["action"]) == 1 and not episode["has_ended"]
        assert recorded_episodes.first_difference(envs, [episode], lambda: None) is None


def test_a_run_goes_on_after_crashes_and_is_not_exact(run, store):
    env = f"env={{id: '{CRASHING}', kwargs: {{every: 300}}, parallel: process, count: 1}}"
    summary = run(env, "steps=500")
    assert summary.status == "completed" and not summary.exact
    assert list(stored_run(store, summary.run).state.inexact) == [RESTARTED]
    assert curve(summary.uri)[-1]["run/dropped_episodes"] == 1


@pytest.mark.parametrize(
    ("how", "status", "shown"),
    [
        ("segfault", -11, 'crashing.py", line'),
        ("os._exit", 7, 'crashing.py", line'),
        ("sys.exit", 1, "crashing.py"),
        ("native exit", 7, ""),
        ("kill", -9, ""),
    ],
)
def test_a_crash_in_this_process_names_the_remedy_and_a_kill_does_not(how, status, shown):
    script = (
        "import numpy, rollyard.envs.config as c, rollyard.envs.factory as f\n"
        "from rollyard.envs.vec_env import open_vec_env\n"
        f"factory = f.Factory.of(c.EnvConfig(id='{CRASHING}', kwargs=dict(how='{how}', every=1)))\n"
        "with open_vec_env(factory, 1) as envs, open_vec_env(factory, 1):\n"
        "    envs.reset([0]), envs.step(numpy.zeros(1, int))\n"
    )
    options = {"env": command_variables(), "capture_output": True, "text": True}
    options["env"].pop("PYTHONFAULTHANDLER", None)
    ended = subprocess.run([sys.executable, "-c", script], **options)
    assert ended.returncode == status and shown in ended.stderr
    assert ended.stderr.count("env.parallel=process") == (how != "kill")


def test_no_remedy_is_named_without_a_crash(capfd):
    with opened(1, id=CRASHING) as envs:
        envs.reset([0])
    assert capfd.readouterr().err == ""


def test_each_core_steps_several_environments_with_the_same_results(monkeypatch):
    monkeypatch.setattr("rollyard.envs.vec_env.subprocesses.usable_cores", lambda: 2)
    keys = {"id": f"{SHARING}:Masked", "metrics": "process"}
    with collecting(5, **keys) as (_, alone), collecting(5, **keys, **PROCESS) as (shared, collect):
        np.testing.assert_equal(collect(40), alone(40))
    assert len({outcome["metrics"]["process"] for outcome in shared.take_outcomes()}) == 2


@pytest.mark.parametrize(
    "name",
    [
        *("SeedsNumPy", "OnePerProcess", "CountsInItsClass", "counts_in_an_object"),
        *("SharesHiddenState", "Waits"),
    ],
)
def test_environments_that_would_affect_each_other_share_no_process(name, capfd):
    assert not can_share_a_process(Factory.of(EnvConfig(id=f"{SHARING}:{name}")))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("line", ["import ctypes", "import psutil", "global day"])
def test_nor_do_those_whose_code_may_hold_state_that_shows_late(line, tmp_path, monkeypatch):
    name = line.replace(" ", "_")
    (tmp_path / f"{name}.py").write_text(f"from {SHARING} import Camera\nimport {name}_engine\n")
    (tmp_path / f"{name}_engine.py").write_text(f"def after_a_year():\n    {line}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert not can_share_a_process(Factory.of(EnvConfig(id=f"{name}:Camera")))
