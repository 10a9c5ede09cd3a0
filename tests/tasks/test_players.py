"""Controllers and ONNX files wherever a policy is only played."""

import importlib
import os
import re
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import pytest

import rollyard
from rollyard import InputError
from rollyard.tasks.records.commits import sha256
from tests.support.environments import Walk
from tests.support.gate_policies import GOOD, HERE, POOR, leftwards, rightwards, shelve
from tests.support.pipelines import ENVS, command

WALK = f"env.id={ENVS}:Walk"
FEW = "gate={episodes: 20, max_episodes: 40}"
FROM_A_FILE = """
from pathlib import Path

ACTION = int(Path("action.txt").read_text())

def act(observation):
    return ACTION
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, store, monkeypatch):
    """The working directory, with `right.onnx`, which always takes action 2."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ROLLYARD_STORE", str(store))
    graph = "right (float[1, 2] x) => (int64[1] y) {y = Constant<value = int64[1] {2}>()}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    onnx.save(model, "right.onnx")
    yield
    sys.modules.pop("by_hand", None)


def write(name, text):
    Path(name).write_text(text)
    os.utime(name, (0, 0))
    importlib.invalidate_caches()


def test_a_player_gets_the_episodes_of_a_run_with_the_same_config(unbroken):
    write("walk.yaml", f"{{env.id: '{ENVS}:Walk', agent.kind: toy, steps: 5000, seed: 0}}")
    model = rollyard.evaluate("right.onnx", "walk.yaml", episodes=4)
    controller = rollyard.evaluate(rightwards, WALK, episodes=4)
    trained = rollyard.evaluate(unbroken.snapshot, trust=True)
    assert model.seeds == controller.seeds == trained.seeds
    assert model.returns == controller.returns != trained.returns
    assert model.mean_return > 0 > rollyard.evaluate(leftwards, WALK, episodes=4).mean_return
    assert (model.snapshot, model.sha256) == (None, sha256(Path("right.onnx").read_bytes()))
    assert controller.player == f"{HERE}:rightwards"


def test_a_configs_evaluation_environment_applies_and_then_the_overrides():
    config = {"env.id": f"{ENVS}:Walk", "evaluate.env.kwargs.length": 3, "rollout.episodes": 2}
    write("walk.yaml", repr(config))
    assert rollyard.evaluate(rightwards, "walk.yaml").lengths == [3, 3]
    for override in ["env.kwargs.length=2", {"env": {"kwargs": {"length": 2}}}]:
        assert rollyard.evaluate(rightwards, "walk.yaml", override).lengths == [2, 2]


def test_a_mapping_that_is_part_of_the_config_does_not_replace_its_evaluation_environment():
    train = {"env": {"id": Walk, "kwargs": {"length": 2}}}
    test = {"evaluate": {"env": {"kwargs": {"length": 3}}}}
    for config in [(train, test), (test, train), (WALK, {"env.kwargs.length": 2}, test)]:
        assert rollyard.evaluate(rightwards, *config, episodes=1).lengths == [3]


def test_a_controller_is_rolled_out_from_the_command_line():
    options = ["--episodes", 2, "--videos", 1, "--csv", "--json"]
    result, _ = command("rollout", f"{HERE}:TiresAfterTen", WALK, *options, cwd=Path.cwd())
    saved = Path(result["rollout"])
    assert saved.parent == Path.cwd() / "rollouts" and len(result["videos"]) == 1
    actions = np.load(saved / "episode-00001.npz")["action"]
    assert set(actions[:10]) == {2} and set(actions[10:]) <= {1}
    assert (saved / "episodes.csv").read_text().count("\n") == 3


def test_either_side_of_a_comparison_may_be_any_player(store, unbroken):
    poor = shelve(store, unbroken.snapshot, POOR)
    ahead, behind = (
        rollyard.compare(*pair, FEW) for pair in [("right.onnx", poor), (poor, rightwards)]
    )
    assert (ahead.verdict, behind.verdict) == ("promote", "reject")
    assert ahead.candidate.sha256 == sha256(Path("right.onnx").read_bytes())
    assert ahead.incumbent.sha256 == ahead.incumbent.weights_sha256 != behind.incumbent.sha256
    both = rollyard.compare("right.onnx", rightwards, FEW, f"gate.{WALK}")
    assert both.candidate.returns == both.incumbent.returns


def test_a_first_version_has_to_beat_any_player(store, unbroken):
    poor, good = (shelve(store, unbroken.snapshot, skill) for skill in (POOR, GOOD))
    for model, incumbent in [("a", "right.onnx"), ("b", good)]:
        verdict = rollyard.promote(poor, FEW, {"gate.incumbent": incumbent}, model=model)
        assert (verdict.verdict, verdict.production) == ("reject", None)
    assert verdict.incumbent.name.startswith(f"skill-{GOOD}@")


def test_a_verdict_identifies_a_controller_by_its_code_and_the_files_it_reads(store, unbroken):
    write("by_hand.py", FROM_A_FILE)
    write("action.txt", "0")
    good = shelve(store, unbroken.snapshot, GOOD)
    rollyard.promote(good, FEW, "gate.incumbent=by_hand:act", model="walker")
    beaten = rollyard.models("walker", 1).promotion.incumbent
    assert beaten.files == {"action.txt": sha256(b"0")} and beaten.weights_sha256 is None

    for name, text in [("action.txt", "2"), ("by_hand.py", f"{FROM_A_FILE}\nEDITED = True")]:
        write(name, text)
        with pytest.raises(InputError, match="by_hand:act is out of date in this process"):
            rollyard.evaluate("by_hand:act", WALK, episodes=1)
        del sys.modules["by_hand"]
        now = rollyard.evaluate("by_hand:act", WALK, episodes=1)
        assert now.files == {"action.txt": sha256(b"2")}
        assert (now.sha256 == beaten.sha256) == (name == "action.txt")


def test_a_scripts_controller_is_identified_with_the_variables_that_it_uses(monkeypatch):
    write("script.py", "def act(observation):\n    return ACTIONS[0]\n")
    monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))
    script.__file__ = str(Path("script.py").absolute())
    exec(compile(Path("script.py").read_text(), script.__file__, "exec"), vars(script))
    checksums = set()
    for script.ACTIONS in ([0], [2]):
        checksums.add(rollyard.evaluate(script.act, {"env.id": Walk}, episodes=1).sha256)
    assert len(checksums - {None}) == 2


def test_a_controllers_episodes_are_never_kept_for_a_rerun(store):
    write(
        "by_hand.py",
        "calls = []\ndef act(_):\n    calls.append(1)\n    return 1 + 0 // (len(calls) - 70)",
    )
    with pytest.raises(InputError, match="by_hand:act raised ZeroDivisionError"):
        rollyard.evaluate("by_hand:act", WALK, "env.kwargs.length=5", episodes=20)
    assert not store.exists()


def test_bad_players_are_refused_by_their_cause(store):
    write("broken.onnx", "not a model")
    for attempt, message in [
        (lambda: rollyard.evaluate("right.onnx"), "Add a preset, a config file or env.id=ID"),
        (lambda: rollyard.evaluate("absent.onnx", WALK), "Cannot read absent.onnx"),
        (lambda: rollyard.evaluate("broken.onnx", WALK), "Cannot read broken.onnx"),
        (lambda: rollyard.evaluate("right.onnx", "cartpole"), "cannot act in this environment"),
        (lambda: rollyard.evaluate(rightwards, WALK, "agent.gamma=1"), "agent.gamma cannot be set"),
        (lambda: rollyard.evaluate(rightwards, WALK, {"evn": {}}), "evn: unknown key"),
        (lambda: rollyard.evaluate(rightwards, WALK, episodes=0), "episodes: must be greater"),
        (lambda: rollyard.evaluate(lambda _: 0, WALK), "defined at the top level"),
        (lambda: rollyard.rollout(rightwards, WALK, task=1), "has no master to choose"),
        (lambda: rollyard.export(rightwards, onnx="a.onnx"), "only a snapshot can be exported"),
        (lambda: rollyard.promote("right.onnx", model="a"), "gate.incumbent=right.onnx"),
    ]:
        with pytest.raises(InputError, match=re.escape(message)):
            attempt()
    assert not store.exists()
