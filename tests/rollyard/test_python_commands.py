"""The commands on snapshots and models as Python functions, whose results equal `--json`."""

import json
import shutil

import pytest

import rollyard
from rollyard import InputError
from rollyard.core import strict_json
from tests.support.gate_policies import GOOD, POOR, shelve
from tests.support.pipelines import ROOT, command


def as_json(summary):
    assert len(repr(summary)) < 900
    return json.loads(strict_json.dumps(summary.model_dump(mode="json")))


@pytest.fixture
def printed(store, monkeypatch):
    monkeypatch.setenv("ROLLYARD_STORE", str(store))
    return lambda *words: command(*words, "--json")[0]


def test_evaluate_rollout_and_export_return_what_the_commands_print(printed, store, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-4", store)
    score = rollyard.evaluate("ppo", {"env.time_limit": 4}, episodes=2, seed=1)
    words = ("ppo", "env.time_limit=4", "--episodes", 2, "--seed", 1)
    assert as_json(score) == printed("evaluate", *words) and score.lengths == [4, 4]

    out = tmp_path / "out"
    saved = rollyard.rollout("ppo", "env.time_limit=4", episodes=2, seed=1, videos=0, out=out)
    assert saved.returns == score.returns and saved.steps == 8
    shutil.rmtree(out)
    assert as_json(saved) == printed("rollout", *words, "--videos", 0, "--out", out)

    exported = rollyard.export("ppo", onnx=tmp_path / "ppo.onnx")
    assert as_json(exported) == printed("export", "ppo", "--onnx", exported.onnx)
    env = {"env": exported.metadata.env | {"time_limit": 4}}
    again = rollyard.evaluate(exported.onnx, env, episodes=2, seed=1)
    assert again.returns == pytest.approx(score.returns, abs=1e-3)
    with pytest.raises(InputError, match=r"agent\.gamma cannot be set"):
        rollyard.evaluate("ppo", {"agent": {"gamma": 0.5}})


def test_the_registrys_functions_return_what_the_commands_print(printed, store, unbroken):
    poor, good = (shelve(store, unbroken.snapshot, skill) for skill in (POOR, GOOD))
    rollyard.promote(poor, model="walker", episodes=10)
    verdict = rollyard.promote(good, {"gate": {"margin": 1}}, model="walker", episodes=20)
    assert (verdict.verdict, verdict.version, verdict.incumbent.name) == (
        "promote",
        2,
        "model:walker@1",
    )
    assert as_json(verdict.but(repeated=True)) == printed("promote", good, "--model", "walker")

    back = rollyard.rollback("walker", to=1)
    assert back.withdrawn == [2]
    assert as_json(back.but(withdrawn=[])) == printed("rollback", "walker", "--to", 1)
    assert as_json(rollyard.models()) == printed("models")
    assert as_json(rollyard.models("walker")) == printed("models", "walker")
    assert as_json(rollyard.models("walker", 2)) == printed("models", "walker@2")
