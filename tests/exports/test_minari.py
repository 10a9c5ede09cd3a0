"""Rollouts as datasets, read back by Minari itself."""

import logging
import shutil
from pathlib import Path

import minari
import numpy as np
import pytest
from gymnasium import spaces as gs

import rollyard
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import open_store
from rollyard.tasks.evaluation.standalone import open_evaluator
from rollyard.tasks.exports import minari_dataset
from rollyard.tasks.exports.saved_rollouts import find_saved_rollout
from tests.support.environments import Spaced
from tests.support.pipelines import ENVS, ROOT, command, flip_a_bit

FIXTURES = ROOT / "tests/fixtures"
PENDULUM = "pendulum-v1-ppo-s0-445ef379"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


def loaded(ref, store, name="mine-v0"):
    minari_dataset.export_minari(find_saved_rollout(str(ref), open_store(store)), name)
    return minari.load_dataset(name)


def rolled_out(summary, out, *overrides, episodes=2, frames=None):
    store = open_store(Path(summary.uri).parent)
    with open_evaluator(summary.run, store, overrides, None, False) as playback:
        return playback.rollout(episodes, frames, 0, str(out)).folder.uri, store.uri


def test_the_command_makes_a_dataset_whose_environment_repeats_it(tmp_path):
    both = ("--minari", "swing/ppo-v0", "--onnx", tmp_path / "policy.onnx")
    result, _ = command("export", PENDULUM, *both, "--store", FIXTURES / "format-1", "--json")
    dataset = minari.load_dataset("swing/ppo-v0")
    assert (result["episodes"], result["steps"]) == (dataset.total_episodes, dataset.total_steps)
    assert list(minari.list_local_datasets()) == ["swing/ppo-v0"] and Path(result["onnx"]).exists()
    [episode], [about] = dataset, dataset.storage.get_episode_metadata([0])
    env = dataset.recover_environment()
    np.testing.assert_array_equal(env.reset(seed=about["seed"])[0], episode.observations[0])
    _, rewards, _, truncations, _ = zip(*map(env.step, episode.actions), strict=True)
    np.testing.assert_allclose(rewards, episode.rewards, atol=1e-6)
    assert list(truncations) == episode.truncations.tolist() == [False] * 23 + [True]


@pytest.mark.parametrize("observation", ["nested", "image", "multi", "scalar"])
def test_every_step_is_kept_to_the_bit_in_its_own_space(run, store, observation):
    kwargs = {"observation": observation, "action": "discrete", "mask": [1, 1, 0]}
    env = (f"env.id={ENVS}:Spaced", f"env.kwargs={kwargs}", "env.action_mask=legal.now")
    summary = run(*env, "steps=200")
    dataset, spaces = loaded(summary.run, store), Spaced(**kwargs)
    assert dataset.observation_space == spaces.observation_space
    assert dataset.action_space == dataset.recover_environment().action_space == spaces.action_space
    saved = list(map(np.load, sorted(Path(summary.uri).glob("rollouts/*/*/*.npz"))))
    assert len(saved) == dataset.total_episodes == 4
    for steps, episode in zip(saved, dataset, strict=True):
        found = {"action": episode.actions, "reward": episode.rewards}
        found |= {"terminated": episode.terminations, "truncated": episode.truncations}
        for leaf in Spaces(spaces.observation_space, spaces.action_space).leaves:
            found[leaf.name] = episode.observations
            for key in leaf.path:
                found[leaf.name] = found[leaf.name][key]
        np.testing.assert_equal(found, dict(steps))


def test_a_family_s_episodes_name_their_tasks():
    dataset = loaded("goals", FIXTURES / "format-3")
    about = dataset.storage.get_episode_metadata(range(2))
    assert [episode["options"] for episode in about] == [{"task": 0}, {"task": 1}]


def test_a_rollout_of_a_copied_snapshot_finds_its_run_by_the_weights(tmp_path):
    [snapshot] = FIXTURES.glob("format-3/goals/snapshots/*")
    copied = shutil.copytree(snapshot, tmp_path / "renamed")
    with open_evaluator(str(copied), open_store(tmp_path), [], None, False) as playback:
        playback.rollout(3, None, 0, str(tmp_path / "out"))
    assert loaded(tmp_path / "out", FIXTURES / "format-3").total_episodes == 3


def test_a_rollout_s_folder_exports_with_an_episode_that_was_cut_short(unbroken, any_store):
    dataset = loaded(*rolled_out(unbroken, any_store, episodes=None, frames=70))
    assert dataset.total_steps == 70 and dataset[dataset.total_episodes - 1].truncations[-1]
    assert dataset.env_spec.entry_point == f"{ENVS}:Walk"


@pytest.mark.parametrize("change", ["kwargs.scale=2", "time_limit=5", "action_repeat=2"])
def test_a_rollout_in_a_changed_environment_does_not_offer_the_run_s(
    unbroken, tmp_path, caplog, change
):
    with caplog.at_level(logging.INFO, "rollyard"):
        dataset = loaded(*rolled_out(unbroken, tmp_path / "out", f"env.{change}"))
    assert dataset.total_episodes == 2 and dataset.env_spec is None
    assert "will not offer recover_environment()" in caplog.text


def test_a_damaged_episode_leaves_no_dataset_and_an_existing_one_stays(store, home):
    shutil.copytree(FIXTURES / "format-3", store)
    steps = loaded("goals", store).total_steps
    with pytest.raises(rollyard.InputError, match="Give a later version"):
        loaded("goals", store)
    flip_a_bit(next(store.glob("goals/rollouts/*/*/episode-00001.npz")))
    with pytest.raises(rollyard.RollyardError, match="does not match its checksum"):
        loaded("goals", store, "mine-v1")
    assert [path.name for path in home.iterdir()] == ["mine-v0"]
    assert minari.load_dataset("mine-v0").total_steps == steps


@pytest.mark.parametrize("name", ["", "mine", "../up-v0", "/ab/c-v0", "a b-v0", "ab//cd/e-v0"])
def test_what_is_no_dataset_s_id_is_refused(name):
    with pytest.raises(rollyard.InputError, match="is not a dataset's id"):
        minari_dataset.vacant_folder(name)


@pytest.mark.parametrize("name", ["data/mine-v0", "ours/data/mine-v0", "theirs-v0/mine-v0"])
def test_a_namespace_that_would_spoil_minari_s_list_is_refused(home, name):
    (home / "theirs-v0/data").mkdir(parents=True)
    with pytest.raises(rollyard.InputError, match="would not list"):
        minari_dataset.vacant_folder(name)


@pytest.mark.parametrize("key", ["arm/angle", 3])
def test_a_key_that_minari_could_not_read_back_is_refused(key):
    spaces = Spaces(gs.Tuple([gs.Dict({key: gs.Discrete(2)})]), gs.Discrete(2))
    with pytest.raises(rollyard.InputError, match=f"cannot store the observation's key {key!r}"):
        minari_dataset._require_plain_keys(spaces)


def test_a_missing_rollout_or_run_is_named(unbroken, tmp_path):
    store = shutil.copytree(FIXTURES / "format-3", tmp_path / "store")
    shutil.rmtree(store / "goals/rollouts")
    with pytest.raises(rollyard.InputError, match="Make one with rollyard rollout"):
        loaded("goals", store)
    with pytest.raises(rollyard.InputError, match="Name that run's store with --store"):
        loaded(rolled_out(unbroken, tmp_path / "out")[0], store)
