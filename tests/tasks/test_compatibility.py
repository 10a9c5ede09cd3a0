"""What a release stored must open, resume and act in every later one."""

import json
import shutil

import numpy as np
import pytest

import rollyard
from rollyard.core.seeds import generator
from rollyard.infra.stores import open_store
from rollyard.tasks.records import commits
from rollyard.tasks.runs.garbage_collection import collect
from rollyard.tasks.runs.lookup import RunIndex
from rollyard.tasks.runs.run_summary import summarize
from rollyard.tasks.runs.verification import verify
from tests.support.pipelines import ROOT, command, curve, stored_run

FORMAT_1 = [
    "env={id: Pendulum-v1, count: 2, time_limit: 24}",
    "agent={kind: ppo, n_steps: 16, batch_size: 16, net_arch: [4]}",
    "prefill.steps=20",
    "evaluate={every: 1000, episodes: 1}",
    "rollout={episodes: 1, videos: 0}",
]
FORMAT_2 = [
    *FORMAT_1,
    "prefill.pool=gpu",
    "train={pool: gpu, keep: 1}",
    "evaluate={every: 60, pool: cpu, resources: {memory: 1Gi}}",
]


@pytest.fixture
def old(store):
    shutil.copytree(ROOT / "tests/fixtures/format-1", store)
    [folder] = store.iterdir()
    return folder


def test_format_1_is_whole_and_its_policy_acts_as_it_did(old, store):
    assert verify(stored_run(store, old.name)).problems == []
    policy = rollyard.load_policy(old.name, store=store)
    [episode] = map(np.load, old.glob("rollouts/*/*/*.npz"))
    actions = [policy.act(observation)[0] for observation in episode["observation"][:-1]]
    np.testing.assert_allclose(actions, episode["action"], atol=1e-6)
    assert np.ptp(actions) > 1e-3


def test_format_1_resumes_in_mid_batch_under_its_default_name(old, store):
    before = curve(old)
    summary = rollyard.run(*FORMAT_1, "steps=500", store=store)
    assert (summary.run, summary.status, summary.steps) == (old.name, "completed", 500)
    assert curve(old)[: len(before)] == before
    assert [row["step"] for row in curve(old)] == list(range(52, 501, 32))
    assert all(reason.startswith("it resumed with a change") for reason in summary.inexact_reasons)


def test_format_3_acts_for_each_task_and_resumes_in_a_warm_up(store):
    shutil.copytree(ROOT / "tests/fixtures/format-3", store)
    assert verify(stored_run(store, "goals")).problems == []
    episodes = list(map(np.load, sorted(store.glob("goals/rollouts/*/*/*.npz"))))
    assert [episode["task"] for episode in episodes] == [0, 1]
    for episode in episodes:
        policy, state = rollyard.load_policy("goals", store=store, task=int(episode["task"])), None
        for observation, expected in zip(episode["observation"], episode["action"], strict=False):
            action, state = policy.act(observation, state)
            assert action == expected
    summary = rollyard.run("steps=300", name="goals", store=store)
    assert [row["train/joint_groups"] for row in curve(summary.uri)] == [0, 2] * 4


def test_format_2_goes_on_from_a_cancel_with_three_rounds_unevaluated(store):
    shutil.copytree(ROOT / "tests/fixtures/format-2", store)
    [old] = store.iterdir()
    assert verify(stored_run(store, old.name)).problems == []
    summary = rollyard.run(*FORMAT_2, "steps=300", store=store, local=True)
    assert (summary.run, summary.status, summary.steps) == (old.name, "completed", 300)
    evaluations = stored_run(store, old.name).evaluations().values()
    assert [evaluation.step for evaluation in evaluations] == [60, 120, 180, 240, 300]


KINDS = ["ppo", "dreamer", "tia", "inverse", "mlsh", "rllib"]


@pytest.fixture
def fourth(store):
    """A run of each kind, two of them with actors; a group; and a model."""
    return shutil.copytree(ROOT / "tests/fixtures/format-4", store)


def assert_acts_as_in(rollout, ref, store):
    [episode] = map(np.load, rollout.glob("rollouts/*/*/*.npz"))
    task = int(episode["task"]) if "task" in episode else None
    [manifest] = rollout.glob("rollouts/*/manifest.json")
    draws = generator(json.loads(manifest.read_text())["score"]["seeds"][0], "act")
    policy, state = rollyard.load_policy(ref, store=store, task=task, seed=draws), None
    for observation, expected in zip(episode["observation"], episode["action"], strict=False):
        action, state = policy.act(observation, state)
        np.testing.assert_allclose(action, expected, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_format_4_is_whole_and_acts_as_it_did(fourth, kind):
    run = stored_run(fourth, kind)
    assert verify(run).problems == [] and summarize(run).status == "completed"
    assert_acts_as_in(fourth / kind, kind, fourth)


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.integration] * (k == "tia")) for k in KINDS]
)
def test_format_4_resumes(fourth, kind):
    before = curve(fourth / kind)
    summary = rollyard.run("steps=300", name=kind, store=fourth)
    assert summary.status == "completed" and summary.steps >= 300
    assert curve(fourth / kind)[: len(before)] == before != curve(fourth / kind)
    committed = {"ppo": 2 * 9, "inverse": 5}.get(kind)  # batches of 16 and of 64 steps
    assert (summary.batches and summary.batches["committed"]) == committed


def test_format_4_has_a_group_and_a_model_that_needs_no_run(fourth, tmp_path):
    group, _ = command("show", "group", "--store", fourth, "--json")
    assert [(run["seed"], run["status"]) for run in group["runs"]] == [(1, "completed")]
    moved = (fourth / "ppo").rename(tmp_path / "ppo")
    assert_acts_as_in(moved, "model:swing@production", fourth)
    ask = ("promote", "group-s1", "--model", "swing", "gate.margin=1000", "--json")
    assert command(*ask, "--store", fourth, status=3)[0]["verdict"] == "inconclusive"


def test_gc_leaves_every_kind_of_run_whole(fourth):
    store = open_store(fourth)
    swept = collect(store, RunIndex(store).all(), hours=0, dry_run=False)
    assert swept.skipped == {} and list(fourth.glob("rllib/snapshots/*/policy.onnx"))
    assert [verify(stored_run(fourth, kind)).problems for kind in KINDS] == [[]] * len(KINDS)


FIFTH_KINDS = [*KINDS, "sac", "dqn"]
GAMES = ["self-play", "two-types"]


@pytest.fixture
def fifth(store):
    """A run of each kind, PPO's with memory; two of several agents; a search; and a model."""
    return shutil.copytree(ROOT / "tests/fixtures/format-5", store)


def test_format_5_is_whole_after_gc_and_acts_as_it_did(fifth):
    store = open_store(fifth)
    assert collect(store, RunIndex(store).all(), hours=0, dry_run=False).skipped == {}
    for run in RunIndex(store).all():
        assert verify(run).problems == [] and summarize(run).status == "completed"
    for kind in FIFTH_KINDS:
        assert_acts_as_in(fifth / kind, kind, fifth)
    for game in GAMES:
        stored = summarize(stored_run(fifth, game)).metrics
        assert rollyard.evaluate(game, store=fifth).means() == pytest.approx(stored)


@pytest.mark.parametrize(
    "kind",
    [  # format 4 resumes the others in CI
        pytest.param(k, marks=[pytest.mark.slow] * (k in (*KINDS, "two-types")))
        for k in FIFTH_KINDS + GAMES
    ],
)
def test_format_5_resumes(fifth, kind):
    before = curve(fifth / kind)
    summary = rollyard.run("steps=300", name=kind, store=fifth)
    assert summary.status == "completed" and summary.steps >= 300
    assert curve(fifth / kind)[: len(before)] == before != curve(fifth / kind)
    assert not [reason for reason in summary.inexact_reasons if "episode" in reason]


def test_format_5_has_a_search_and_a_model_whose_environment_has_moved(fifth, tmp_path):
    search = rollyard.show("search", store=fifth)
    assert len(search.trials) == 2 and search.best_return is not None
    assert_acts_as_in((fifth / "sac").rename(tmp_path / "sac"), "model:swing", fifth)
    found = rollyard.compare("ppo", "model:swing", "gate.max_episodes=10", store=fifth)
    assert found.candidate.metrics["length"] == 10


@pytest.mark.parametrize(
    "ask", ["show ppo", "evaluate ppo", "cancel ppo", "run --name ppo steps=1e3"]
)
def test_a_run_that_a_newer_release_went_on_with_is_refused_and_left_as_it_is(fourth, ask):
    log = fourth / "ppo/log"
    newer = commits.Manifest(format=commits.FORMAT + 1)
    (log / f"{len(list(log.iterdir())):08d}.json").write_bytes(newer.encode())
    before = set(fourth.rglob("*.*"))
    _, errors = command(*ask.split(), "--store", fourth, status=2)
    assert f"has format {newer.format}" in errors and "Upgrade Rollyard" in errors
    assert set(fourth.rglob("*.*")) == before
