"""An interrupted evaluation or rollout keeps its episodes, and ends as an unbroken one does."""

import contextlib
import shutil
import signal
from pathlib import Path

import pytest

import rollyard
from rollyard.agents.mlsh.evaluator import MLSHEvaluator
from rollyard.core.errors import InputError
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.infra.stores import open_store
from rollyard.tasks.evaluation.standalone import open_evaluator
from rollyard.tasks.records.commits import load
from rollyard.tasks.records.manifests import Rollout
from rollyard.tasks.runs.garbage_collection import collect
from tests.support.environments import Walk, WatchedWalk
from tests.support.pipelines import ENVS, MLSH, TOY, flip_a_bit, stored_run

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
def whole(tmp_path_factory):
    rollyard.run(*TOY, *SHORT, name="mine", store=(store := tmp_path_factory.mktemp("whole")))
    return store


@pytest.fixture(scope="module")
def expected(whole):
    return results(whole)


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


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def ask(whole, tmp_path):
    """Plays as a command does, in a copy of the store, and stops in the fourth episode if told."""
    store = open_store(shutil.copytree(whole, tmp_path / "store"))

    def ask(command, *overrides, stop=None, frames=None):
        WatchedWalk.seeds, WatchedWalk.hooks = [], {SEEDS["rollout"][3]: stop} if stop else {}
        with (
            pytest.raises((KeyboardInterrupt, Killed)) if stop else contextlib.nullcontext(),
            open_evaluator("mine", store, overrides, None, False) as evaluator,
        ):
            if command == "evaluate":
                score = evaluator.evaluate(None)
                assert not (store / "_played").files()
                return score
            out = str(tmp_path / "out") if command == "rollout --out" else None
            rollout = evaluator.rollout(None, frames, None, out, open_store(tmp_path / "all"))
            assert set(rollout.verify().folder.names()) == {
                "manifest.json",
                *rollout.manifest.files,
            }
            return rollout.manifest.score

    return ask


every_command = pytest.mark.parametrize("command", ["evaluate", "rollout", "rollout --out"])


@every_command
@pytest.mark.parametrize("how", [interrupt, kill])
def test_a_command_plays_only_the_remaining_episodes(ask, expected, monkeypatch, command, how):
    if how is kill:
        monkeypatch.setattr("rollyard.tasks.evaluation.resumable_commands._SAVE_SECONDS", -1)
    ask(command, stop=how)
    assert ask(command) == expected[1] and played_again("rollout") == [3]


def test_a_rollout_of_so_many_frames_resumes_in_its_folder(ask, expected, tmp_path):
    frames = sum(expected[1].lengths[:3]) + 1
    ask("rollout", stop=interrupt, frames=frames)
    assert ask("rollout", frames=frames).returns == expected[1].returns[:3]
    [folder] = (tmp_path / "all").iterdir()
    assert (
        played_again("rollout") == [3]
        and load(open_store(folder), Rollout).manifest.frames == frames
    )


def test_another_command_leaves_an_unfinished_rollout_alone(ask):
    ask("rollout --out", stop=interrupt)
    with pytest.raises(InputError, match="is not empty"):
        ask("rollout --out", "env.kwargs.scale=2")
    ask("rollout --out")
    assert played_again("rollout") == [3]


@every_command
@pytest.mark.parametrize("change", ["file", "behaviour"])
def test_a_command_keeps_nothing_of_a_changed_environment(
    ask, tmp_path, monkeypatch, command, change
):
    (level := tmp_path / "level.txt").write_text("easy")
    ask(command, f"env.kwargs.level={level}", stop=interrupt)
    if change == "file":
        level.write_text("hard")
    else:
        monkeypatch.setattr(Walk.__init__, "__defaults__", (30, 2.0, None))
    ask(command, f"env.kwargs.level={level}")
    assert played_again("rollout") == [1, 2, 3]


def test_a_command_keeps_nothing_of_edited_code(ask, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = f"from {ENVS} import WatchedWalk\n\nclass Mine(WatchedWalk):\n    rare = "
    (module := tmp_path / "edited_between_commands.py").write_text(source + "1")
    ask("evaluate", f"env.id={module.stem}:Mine", stop=interrupt)
    module.write_text(source + "22")
    ask("evaluate", f"env.id={module.stem}:Mine")
    assert played_again("rollout") == [1, 2, 3]


def test_an_evaluator_adapts_only_the_remaining_masters(store, monkeypatch):
    adapted, train = [], MLSHEvaluator.train_master

    def train_master(evaluator, context, weights, fresh):
        adapted.append(fresh.seed)
        if len(adapted) == 3:
            terminate()
        return train(evaluator, context, weights, fresh)

    monkeypatch.setattr(MLSHEvaluator, "train_master", train_master)
    with pytest.raises(rollyard.Interrupted):
        rollyard.run(*MLSH, "steps=200", name="mine", store=store)
    rollyard.run(*MLSH, "steps=200", name="mine", store=store)
    assert adapted[3:4] == adapted[2:3] and len(adapted) == 5
    rollyard.run(*MLSH, "steps=200", name="whole", store=store)
    [mine], [other] = (stored_run(store, name).evaluations().values() for name in ("mine", "whole"))
    assert mine.score == other.score
    assert mine.files["weights.safetensors"].sha256 == other.files["weights.safetensors"].sha256
