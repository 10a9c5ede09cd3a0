"""An interrupted evaluation or rollout keeps its episodes, and ends as an unbroken one does."""

import signal
from pathlib import Path

import pytest

import rollyard
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.infra.stores import open_store
from rollyard.tasks.records.commits import load
from rollyard.tasks.records.manifests import Rollout
from rollyard.tasks.runs.garbage_collection import collect
from tests.support.environments import WatchedWalk
from tests.support.pipelines import ENVS, TOY, flip_a_bit, stored_run

SHORT = (
    f"env.id={ENVS}:WatchedWalk",
    "env.metrics=[success]",
    "steps=300",
    "evaluate.episodes=4",
    "rollout.csv=true",
)
SEEDS = {
    step: [episode_seed(0, purpose, index) for index in range(4)]
    for step, purpose in {"evaluate": Purpose.EVALUATE, "rollout": Purpose.ROLLOUT}.items()
}


class Killed(BaseException):
    pass


def terminate():
    signal.raise_signal(signal.SIGTERM)


def kill():
    raise Killed


def stop_in_the_fourth_episode(run, step, *overrides, how=terminate):
    WatchedWalk.hooks = {SEEDS[step][3]: how}
    with pytest.raises((rollyard.Interrupted, Killed)):
        run(*SHORT, *overrides, name="mine")
    WatchedWalk.seeds = []


def played_again(step):
    """The first episode is left out, as an evaluation replays it to see that it repeats."""
    return [index for index in (1, 2, 3) if SEEDS[step][index] in WatchedWalk.seeds]


def results(store):
    run = stored_run(store, "mine")
    rollout = load(run.folder / run.state.rollout.path, Rollout).verify().manifest
    files = {name: file.sha256 for name, file in rollout.files.items()}
    scores = [
        (e.score, e.files["recording.safetensors"].sha256) for e in run.evaluations().values()
    ]
    return scores, rollout.score, rollout.frames, files


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    rollyard.run(*TOY, *SHORT, name="mine", store=(store := tmp_path_factory.mktemp("whole")))
    return results(store)


@pytest.mark.parametrize("step", SEEDS)
@pytest.mark.parametrize("how", [terminate, kill])
def test_only_the_remaining_episodes_are_played(run, store, expected, step, how):
    often = ["train.checkpoint_seconds=1e-9"] if how is kill else []
    stop_in_the_fourth_episode(run, step, *often, how=how)
    collect(open_store(store), [stored_run(store, "mine")], hours=0, dry_run=False)
    assert run(*SHORT, name="mine").exact
    assert played_again(step) == [3] and results(store) == expected
    assert not (stored_run(store, "mine").folder / "played").files()


@pytest.mark.parametrize("pattern", ["played/**/*.safetensors", "rollouts/**/*1.npz"])
def test_damaged_episodes_are_played_again(run, store, expected, pattern):
    stop_in_the_fourth_episode(run, "rollout")
    flip_a_bit(next(Path(store, "mine").glob(pattern)))
    run(*SHORT, name="mine")
    assert played_again("rollout") == [1, 2, 3] and results(store) == expected


@pytest.mark.parametrize("change", ["evaluate.deterministic=false", "env.metrics=[left]"])
def test_episodes_under_other_rules_are_not_kept(run, change):
    stop_in_the_fourth_episode(run, "evaluate")
    run(*SHORT, change, name="mine")
    assert played_again("evaluate") == [1, 2, 3]


def test_episodes_on_a_file_that_changed_meanwhile_are_not_kept(run, tmp_path):
    (level := tmp_path / "level.txt").write_text("easy")
    named = f"env.kwargs.level={level}"
    stop_in_the_fourth_episode(
        run, "evaluate", named, how=lambda: (level.write_text("hard"), terminate())
    )
    level.write_text("easy")
    run(*SHORT, named, name="mine", accept_changes=True)
    assert played_again("evaluate") == [1, 2, 3]
