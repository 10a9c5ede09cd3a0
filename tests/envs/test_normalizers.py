"""Gymnasium's normalising wrappers: scores are true, and snapshots need nothing of theirs."""

import runpy
import sys

import numpy as np
import onnxruntime
import pytest

import rollyard
from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.errors import InputError
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.player import EpisodeSpec, Player
from rollyard.envs.vec_env import open_vec_env
from rollyard.infra.stores import open_store
from rollyard.tasks.evaluation.standalone import open_evaluator
from rollyard.tasks.exports.onnx import export_onnx
from rollyard.tasks.planning import resume, warm_start
from tests.support import gate_policies
from tests.support.pipelines import ROOT, curve, stored_run
from tests.support.scales import HERE

BOTH = ["gymnasium.wrappers:NormalizeObservation", "gymnasium.wrappers:NormalizeReward"]
RUN = [
    f"env={{id: '{HERE}:cleanrl', count: 4}}",
    "agent={kind: ppo, n_steps: 32, learning_rate: 0.01, n_epochs: 4, net_arch: [8]}",
    "agent={normalize_observations: false, normalize_rewards: false}",
    "prefill.steps=100",
    "evaluate={every: 740, episodes: 3}",
    "rollout={episodes: 3, videos: 0}",
]


def played(name, wrappers=(), version=2, **keys):
    """The second of two random episodes."""
    config = EnvConfig(id=f"{HERE}:{name}", wrappers=[{"id": w} for w in wrappers], **keys)
    with open_vec_env(Factory.of(config, version).for_learning(), 1) as envs:
        spaces = envs.spaces
        player = Player(RandomPolicy(spaces), spaces, False, 99, True)
        return list(player.play(envs, [EpisodeSpec(1), EpisodeSpec(2)]))[-1]


@pytest.mark.parametrize(
    ("name", "wrappers", "keys"),
    [
        ("cleanrl", [], {}),
        ("cleanrl", [], {"python": sys.executable}),
        ("Gauge", BOTH, {}),
        ("Gauge", [*BOTH[::-1], f"{HERE}:Counting"], {}),
        ("Gauge", [f"{HERE}:ClippedNormalizer"], {}),
    ],
)
def test_the_environment_gives_its_own_values(name, wrappers, keys, monkeypatch):
    monkeypatch.chdir(ROOT)
    np.testing.assert_equal(played(name, wrappers, **keys), played("Gauge"))


@pytest.mark.parametrize(
    ("name", "wrappers", "error"),
    [
        ("squashed", [], "TransformObservation changes the observation after NormalizeObs"),
        ("Gauge", [*BOTH, f"{HERE}:Halving"], "Halving changes the reward after NormalizeReward"),
    ],
)
def test_a_wrapper_that_needs_normalised_values_is_refused(name, wrappers, error):
    with pytest.raises(InputError, match=error):
        played(name, wrappers)


def test_an_earlier_releases_policy_keeps_the_wrappers_and_gets_true_returns():
    old, bare = played("cleanrl", version=1), played("Gauge")
    assert old["outcome"] == bare["outcome"]
    assert max(np.abs(old["steps"][key]).max() for key in ("observation", "reward")) <= 10


def test_scores_are_true_and_the_snapshot_and_its_export_act_on_raw_observations(
    store, tmp_path, monkeypatch, capsys
):
    summary = rollyard.run(*RUN, "steps=1380", name="whole", store=store)
    assert summary.mean_return == 1000 and 400 < summary.baseline_return < 600
    assert curve(summary.uri)[-1]["episode/return"] > 800

    raw, policy = np.float32([[600, 500], [500, 600]]), rollyard.load_policy("whole", store=store)
    assert [policy.act(row)[0] for row in raw] == [0, 1]
    with open_evaluator("whole", open_store(store), [], None, False) as playback:
        (file := tmp_path / "policy.onnx").write_bytes(export_onnx(playback).model)
    session = onnxruntime.InferenceSession(file)
    assert session.run(["action"], {"observation": raw})[0].tolist() == [0, 1]
    monkeypatch.setattr(sys, "argv", ["play_onnx.py", str(file), "5"])
    runpy.run_path(str(ROOT / "examples/play_onnx.py"), run_name="__main__")
    assert capsys.readouterr().out.split()[-1] == "1000.0"

    rollyard.run(*RUN, "steps=700", name="parts", store=store)
    resumed = rollyard.run(*RUN, "steps=1380", name="parts", store=store)
    assert resumed.exact and resumed.weights_sha256 == summary.weights_sha256


def test_an_earlier_releases_run_goes_on_inexactly_and_competes_as_it_acted(store, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(warm_start, "spaces_version", lambda _: 1)
        patched.setattr(resume, "noting_normalizers", lambda state, _: state)
        rollyard.run(*RUN, "steps=700", name="old", store=store)
    before = stored_run(store, "old").conditions()
    old = rollyard.run(*RUN, "steps=1380", name="old", store=store)
    assert "normalising wrappers" in " ".join(old.inexact_reasons)
    assert stored_run(store, "old").conditions() != before  # its earlier scores were normalised

    rollyard.run(*RUN, "steps=1380", name="new", store=store)
    gate_policies.ask(store, "old", "episodes=20")
    comparison = gate_policies.ask(store, "new", "episodes=20").comparison.manifest
    assert comparison.candidate.score.mean("return") == 1000
    assert comparison.incumbent.score.mean("return") > 800


def test_a_controller_sees_raw_observations_beside_an_earlier_releases_run(store, run, monkeypatch):
    monkeypatch.setattr(warm_start, "spaces_version", lambda _: 1)
    run(f"env.id={HERE}:cleanrl", "steps=200", name="old")
    few = "gate={episodes: 10, max_episodes: 10}"
    compared = rollyard.compare("old", f"{HERE}:by_threshold", few, store=store)
    assert compared.incumbent.returns == [1000] * 10
