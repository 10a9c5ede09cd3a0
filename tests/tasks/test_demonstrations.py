"""`prefill.policy` and `prefill.episodes`: their sources, their checks, and cloning."""

import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pytest
from gymnasium import spaces as gs
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import rollyard
from rollyard.core.errors import InputError
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import open_store
from rollyard.tasks.evaluation.standalone import open_evaluator
from rollyard.tasks.exports.onnx import export_onnx
from rollyard.tasks.players.policy_sources import find_policy_source
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import load
from rollyard.tasks.records.imported_episodes import checked_episodes, find_episodes
from rollyard.tasks.records.manifests import EPISODES, Chunk, Prefill
from rollyard.tasks.steps import prefill as prefill_step
from tests.support.pipelines import PPO, TOY, trainer_for

CARTPOLE = ("env={id: CartPole-v1, count: 1, time_limit: 30}", "steps=101", "evaluate.episodes=1")
LEAN = f"prefill.policy={__name__}:lean"
DATASET = "prefill.episodes=minari:shop/expert-v0"
SEEN, PUSH = gym.make("CartPole-v1").observation_space, gs.Discrete(2)


def lean(observation):
    return int(observation[2] + observation[3] > 0)


def shaky(observation):
    return np.random.default_rng().integers(2)


def swing(observation):
    return [-observation[1]]


@pytest.fixture
def run(store):
    return lambda *more, **options: rollyard.run(*TOY, *CARTPOLE, *more, store=store, **options)


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


def write_dataset(datasets, observation=SEEN, action=PUSH, **changes):
    shutil.rmtree(datasets, ignore_errors=True)
    (folder := datasets / "shop/expert-v0").mkdir(parents=True)
    storage = MinariStorage.new(folder / "data", observation, action)
    storage.update_metadata({"dataset_id": "shop/expert-v0", "minari_version": "0.5.3"})
    episode = {
        "observations": np.arange(16, dtype=np.float32).reshape(4, 4) / 100,
        "actions": np.array([1, 0, 1]),
        "rewards": [1.0, 2.0, 3.0],
        "terminations": [False, False, True],
        "truncations": [False] * 3,
    }
    storage.update_episodes([EpisodeBuffer(**episode | changes) for _ in range(40)])


def demonstrations(summary):
    prefill = load(open_store(summary.uri) / "prefill", Prefill)
    chunks = (load(prefill.folder / name, Chunk) for name in prefill.manifest.demonstrations)
    return [one["steps"] for chunk in chunks for one in array_trees.unpack(chunk.read(EPISODES))]


def test_a_policy_plays_beside_a_dataset_and_the_baseline_stays_random(run, datasets):
    write_dataset(datasets)
    summary = run(LEAN, DATASET)
    imported, played = (episodes := demonstrations(summary))[:40], episodes[40:]
    assert imported[-1]["action"].tolist() == [1, 0, 1]
    assert imported[-1]["reward"].tolist() == [1, 2, 3]
    assert [len(steps["reward"]) for steps in played] == [30, 30, 30, 10]
    assert played[0]["action"].tolist() == [*map(lean, played[0]["observation"][:-1])]
    assert summary.exact
    assert summary.baseline_return == run(DATASET).baseline_return == run().baseline_return < 30


def test_a_changed_dataset_is_another_run_and_a_deleted_one_is_not_missed(run, datasets):
    write_dataset(datasets)
    old = run(DATASET)
    assert run(DATASET).run == old.run
    write_dataset(datasets, rewards=[1.0, 2.0, 4.0])
    assert demonstrations(run(DATASET))[0]["reward"][-1] == 4
    with pytest.raises(
        InputError, match=r"changed since it began: prefill\.episodes\. Add --fresh"
    ):
        run(DATASET, name=old.run)
    assert run(DATASET, "steps=120", name=old.run, accept_changes=True).steps == 120
    shutil.rmtree(datasets)
    assert run(DATASET, "steps=140", name=old.run).exact


def test_a_prefill_never_reads_another_dataset_than_the_one_checked(run, datasets, monkeypatch):
    def after_a_change(stored, **options):
        write_dataset(datasets, rewards=[0.0] * 3)
        return changed_sources(stored, **options)

    write_dataset(datasets)
    changed_sources = prefill_step.changed_sources
    monkeypatch.setattr(prefill_step, "changed_sources", after_a_change)
    with pytest.raises(InputError, match=r"prefill\.episodes is not as when the run began"):
        run(DATASET)
    with pytest.raises(InputError, match=r"the old run is kept\)\.$"):
        run(DATASET, accept_changes=True)


def test_the_file_that_a_controller_loads_is_part_of_the_run(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    source = "import pathlib\nSIDE = int(pathlib.Path('side').read_text())\nact = lambda _: SIDE\n"
    Path("one_sided.py").write_text(source)
    Path("side").write_text("0")
    assert not demonstrations(run("prefill.policy=one_sided:act"))[0]["action"].any()
    Path("side").write_text("1")
    with pytest.raises(InputError, match="side changed after it was loaded"):
        run("prefill.policy=one_sided:act")
    del sys.modules["one_sided"]
    assert demonstrations(run("prefill.policy=one_sided:act"))[0]["action"].all()
    del sys.modules["one_sided"]


def test_a_controller_with_unseeded_noise_is_not_called_exact(run):
    summary = run(f"prefill.policy={__name__}:shaky", "env.id=Acrobot-v1", "env.time_limit=100")
    assert not summary.exact
    assert "prefill.policy draws" in summary.inexact_reasons[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": gs.Discrete(3)}, r"action is Discrete\(3\), but the environment's is Disc"),
        ({"observation": gs.Box(-1, 1, (4,))}, r"its observation is Box\(-1.0, 1.0, \(4,\)"),
        ({"actions": np.array([1, 2, 1])}, "episode 0 of shop/expert-v0: an action is outside"),
        ({"terminations": [True] * 3}, "goes on after it has terminated"),
        ({"truncations": [True] * 3}, "goes on after it has truncated"),
    ],
)
def test_a_dataset_that_does_not_fit_is_refused_with_the_difference(datasets, changes, message):
    write_dataset(datasets, **changes)
    with pytest.raises(InputError, match=message):
        next(checked_episodes(find_episodes("minari:shop/expert-v0"), 0, Spaces(SEEN, PUSH)))


def test_a_dataset_gives_the_entries_in_use_and_its_masks_are_obeyed(datasets):
    def read(mask):
        seen = {"a": np.ones((4, 4), np.float32), "b": np.zeros(4, int)}
        infos = {"legal": np.tile(mask, (4, 1))}
        write_dataset(datasets, gs.Dict(a=SEEN, b=PUSH), observations=seen, infos=infos)
        spaces = Spaces(gs.Dict(a=SEEN), PUSH, "info.legal")
        return next(checked_episodes(find_episodes("minari:shop/expert-v0"), 0, spaces))

    steps = read([1, 1])
    assert steps["observation.a"].all() and steps["action_mask"].all()
    assert "observation.b" not in steps
    with pytest.raises(InputError, match="an action that its mask forbids"):
        read([0, 1])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([DATASET], "prefill.episodes: there is no Minari dataset shop/expert-v0"),
        (["prefill.policy=absent"], "prefill.policy: There is no run absent"),
        (["prefill.policy=absent.onnx"], "prefill.policy: Cannot read absent.onnx"),
        ([f"prefill.policy={__name__}:swing"], r"prefill.policy: .* is not an action"),
        ([LEAN, "prefill.steps=0"], "prefill.policy would play nothing"),
        ([*PPO, LEAN], "agent.imitate: ppo learns from .* only by cloning"),
        ([*PPO, "agent.imitate=5"], "agent.imitate: there is nothing to imitate"),
        ([*PPO, LEAN, "agent.imitate=5", "prefill.steps=9e11", "steps=9.9e11"], "need 23,400.0 GB"),
        (["agent.kind=mlsh", LEAN], "prefill.policy: mlsh would learn nothing"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run_exists(run, store, overrides, message):
    with pytest.raises(InputError, match=message):
        run(*overrides)
    assert not store.exists()


def test_demonstrations_count_against_memory_beside_the_replay(run, store, datasets, monkeypatch):
    """A row has 34 bytes. Only the prefill finds out how many steps a folder holds."""
    monkeypatch.setattr("rollyard.agents.replay.demonstrations.usable_memory", lambda: 34 * 600)
    write_dataset(datasets)
    dqn = "agent={kind: dqn, buffer_size: 500}"
    refusal = r"prefill: 120 steps of demonstrations need .* GB for agent\.buffer_size"
    with pytest.raises(InputError, match=refusal):
        run(dqn, DATASET)
    assert not store.exists()
    episodes = checked_episodes(find_episodes("minari:shop/expert-v0"), 0, Spaces(SEEN, PUSH))
    for index, episode in enumerate(episodes):
        np.savez(datasets / f"{index}.npz", **episode)
    with pytest.raises(InputError, match=refusal):
        run(dqn, f"prefill.episodes={datasets}")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = ArgMax <axis = 1, keepdims = 0> (x)", None),
        ("y = Cast <to = 7> (x)", "is not an action"),
        ("y = Multinomial <dtype = 7> (x)", "Export the deterministic policy"),
    ],
)
def test_another_librarys_onnx_model_acts_by_position(tmp_path, body, message):
    def act():
        source = find_policy_source(str(tmp_path / "old.onnx"), open_store(tmp_path))
        policy = source.policy(Spaces(gs.Box(0, 1, (3,), np.float64), gs.Discrete(3)), 1)
        return policy.act({"observation": np.eye(3)[[2, 0]]}, {}, None, True)[0]

    text = f'<ir_version: 8, opset_import: ["" : 17]> old (float[1, 3] x) => (int64[] y) {{{body}}}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "old.onnx")
    if message:
        with pytest.raises(InputError, match=message):
            act()
    else:
        assert act().tolist() == [[2], [0]]


def test_ppo_clones_a_controller_once_and_the_clone_demonstrates_in_turn(run, store, tmp_path):
    cloning = ["agent={kind: ppo, imitate: 400, n_steps: 64}", "env.time_limit=500", LEAN]
    cloning += ["prefill.steps=2000", "evaluate.every=9000"]
    clone = run(*cloning, "steps=2001")
    assert clone.mean_return >= 300 > 40 > clone.baseline_return

    with open_evaluator(clone.run, open_store(store), [], None, False) as evaluator:
        (tmp_path / "clone.onnx").write_bytes(export_onnx(evaluator).model)
    by_ref, by_file = (run(f"prefill.policy={x}") for x in (clone.run, tmp_path / "clone.onnx"))
    assert len(demonstrations(by_ref)[0]["reward"]) == 30
    np.testing.assert_equal(demonstrations(by_ref), demonstrations(by_file))
    with pytest.raises(InputError, match=r"prefill\.policy: The environment does not fit"):
        run(f"prefill.policy={clone.run}", "env.id=Acrobot-v1")

    assert run(*cloning, "steps=2002").weights_sha256 == clone.weights_sha256


def test_a_cloned_gaussian_keeps_some_noise():
    rng = np.random.default_rng(0)
    seen = rng.uniform(-1, 1, (501, 3)).astype(np.float32)
    episode = {"observation": seen, "action": -seen[:-1, 1:2], "reward": np.zeros(500)}
    with trainer_for("env.id=Pendulum-v1", "agent.imitate=2000") as (trainer, _):
        trainer.add_demonstration(episode | {"terminated": np.zeros(500, bool)})
        trainer.imitate(lambda: None)
        policy, rows = trainer.policy(), {"observation": np.tile(seen[:1], (2000, 1))}
    actions = policy.act(rows, {}, rng, False)[0]
    assert (actions.mean(), actions.std()) == pytest.approx((-seen[0, 1] / 2, 0.2), abs=0.03)


def test_demonstrations_are_refused_behind_a_normaliser_that_a_warm_start_keeps(store, monkeypatch):
    monkeypatch.setattr("rollyard.tasks.planning.warm_start.spaces_version", lambda source: 1)
    wrapper = "env.wrappers=gymnasium.wrappers:NormalizeObservation"
    with pytest.raises(InputError, match="would not see the environment's own observations"):
        rollyard.check(*PPO, "env.id=CartPole-v1", LEAN, "agent.imitate=1", wrapper, store=store)
