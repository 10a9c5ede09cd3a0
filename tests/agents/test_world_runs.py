"""What the world models add to a run: a stored replay, imported episodes and pictures."""

import contextlib
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rollyard
from rollyard.agents.dreamer.trainer import DreamerTrainer
from rollyard.infra.stores import open_store
from rollyard.tasks.records import array_trees, replay_chunks
from rollyard.tasks.records.manifests import ROWS
from rollyard.tasks.runs.garbage_collection import _unreferenced, collect
from rollyard.tasks.runs.verification import verify
from tests.support.pipelines import ENVS, WORLD, curve, flip_a_bit, stored_run

SMALL = ("agent.replay_capacity=500", "evaluate.every=200", "train.keep=3")


@pytest.fixture
def run(store):
    return lambda *more, **options: rollyard.run(*WORLD, *more, **{"store": store, **options})


def stored_rows(store, name):
    run = stored_run(store, name)
    chunks = list(replay_chunks.chunks(run.folder, run.newest_checkpoint().replay))[::-1]
    pieces = [array_trees.unpack_arrays(chunk.read(ROWS)) for chunk in chunks]
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}


def test_a_full_replay_is_bounded_in_the_store_and_survives_a_damaged_chunk(run, store, tmp_path):
    whole = run(*SMALL, "steps=1400", store=tmp_path / "whole")
    name = run(*SMALL, "steps=1200").run
    chunks = sorted(store.glob("*/replay/*/rows.safetensors"))
    sizes = [len(array_trees.unpack_arrays(chunk.read_bytes())["reward"]) for chunk in chunks]
    assert len(sizes) == 5 and max(sizes) < 280  # a round's steps, in segments of 64
    assert collect(open_store(store), [stored_run(store, name)], 0, False).removed == []
    flip_a_bit(chunks[-2])
    assert len(verify(stored_run(store, name)).problems) == 1
    resumed = run(*SMALL, "steps=1400")
    assert resumed.exact and resumed.weights_sha256 == whole.weights_sha256
    assert curve(resumed.uri) == curve(whole.uri)


def test_updates_keep_their_ratio_to_steps(run):
    rows = curve(run(*SMALL).uri)
    assert [row["train/updates"] for row in rows[:3]] == [2, 4, 6]
    assert [row["step"] for row in rows[:3]] == [100, 164, 228]


def test_an_earlier_rollout_is_imported_and_only_topped_up(run, store):
    source = run(*SMALL, "steps=200", name="source")
    first = np.load(min(Path(source.rollout).rglob("*.npz")))
    summary = run(*SMALL, "steps=200", "prefill.steps=150", f"prefill.episodes={source.rollout}")
    rows, length = stored_rows(store, summary.run), len(first["reward"])
    np.testing.assert_array_equal(rows["observation"][: length + 1], first["observation"])
    np.testing.assert_array_equal(rows["action"][: length + 1, 0], [0, *first["action"]])
    assert curve(summary.uri)[0]["step"] == (~rows["first"]).sum() == 150


def dreamers_episode(path, side=8, **changes):
    path.parent.mkdir(exist_ok=True)
    episode = {
        "image": np.arange(4, dtype=np.uint8)[:, None, None, None]
        + np.zeros((side, side, 3), "u1"),
        "action": np.float16([[0], [-1], [0.5], [1]]),
        "reward": np.float16([0, 1, 2, 3]),
        "discount": np.float16([1, 1, 1, 0]),
        "velocity": np.zeros((4, 9)),
    }
    np.savez_compressed(path, **episode | changes)


PIXELS = (f"env.id={ENVS}:Lamp", "steps=100", "prefill.steps=3", "evaluate.every=100")


def test_dreamers_own_episodes_are_imported_and_tia_draws_its_strips(run, store, tmp_path):
    dreamers_episode(tmp_path / "episodes/20210101T000000-0a-4.npz")
    summary = run(*PIXELS, "agent.kind=tia", f"prefill.episodes={tmp_path / 'episodes'}")
    rows = {key: column[:4] for key, column in stored_rows(store, summary.run).items()}
    assert rows["observation"][:, 0, 0, 0].tolist() == rows["reward"].tolist() == [0, 1, 2, 3]
    assert rows["action"][:, 0].tolist() == [0, -1, 0.5, 1]
    assert rows["terminated"].tolist() == rows["first"].tolist()[::-1] == [False] * 3 + [True]

    sizes = {path.stem[13:]: Image.open(path).size for path in Path(summary.uri).glob("pictures/*")}
    assert sizes == {"open_loop": (15 * 9, 3 * 3 * 9), "separation": (15 * 9, 3 * 4 * 9)}
    events = EventAccumulator(f"{summary.uri}/tensorboard").Reload()
    assert sorted(events.Tags()["images"]) == ["model/open_loop", "model/separation"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"side": 64},
            r"observation has the shape \(4, 64, 64, 3\), but this run needs \(4, 8, 8, 3\)",
        ),
        ({"action": np.zeros((4, 6))}, r"action has the shape \(4, 6\)"),
        ({"action": np.full((4, 1), 3.0)}, "between -1 and 1"),
        ({"reward": np.float16([0, 1, np.inf, 0])}, "not finite"),
        ({"reward": np.array([{}, 1, 2, 3])}, "Object arrays cannot be loaded"),
    ],
)
def test_episodes_that_do_not_fit_are_refused_before_the_run_exists(
    run, store, tmp_path, changes, message
):
    dreamers_episode(tmp_path / "episodes/a.npz", **changes)
    with pytest.raises(rollyard.InputError, match=rf"episodes/a\.npz: .*{message}"):
        run(*PIXELS, f"prefill.episodes={tmp_path / 'episodes'}")
    assert not store.exists()


def test_a_replay_that_cannot_fit_is_refused_before_the_run_exists(run, store):
    with pytest.raises(
        rollyard.InputError, match=r"1,000,000,000,000 rows of 26 bytes need 26,000"
    ):
        run("agent.replay_capacity=1e12")
    assert not store.exists()


def test_a_non_finite_loss_is_named(run, meter):
    meter.hooks |= dict.fromkeys(range(300, 400), lambda: {1: 1e38})
    with pytest.raises(rollyard.RollyardError, match=r"reward_loss.* became non-finite"):
        run(*SMALL)


def test_a_checkpoint_in_the_middle_of_a_burst_resumes_exactly(run, tmp_path, monkeypatch):
    whole = run(*SMALL, "steps=400", store=tmp_path / "whole")
    batch = DreamerTrainer._batch

    def interrupting(trainer, update):
        if update == 2:  # the first of the second burst's two
            os.kill(os.getpid(), signal.SIGTERM)
        return batch(trainer, update)

    with monkeypatch.context() as patch, pytest.raises(rollyard.Interrupted):
        patch.setattr(DreamerTrainer, "_batch", interrupting)
        run(*SMALL, "steps=400")
    [saved] = tmp_path.glob("store/*/checkpoints/*/state.safetensors")
    assert array_trees.unpack(saved.read_bytes())["trainer"]["totals"]["updates"] == 1
    resumed = run(*SMALL, "steps=400")
    assert resumed.exact and resumed.weights_sha256 == whole.weights_sha256
    assert curve(resumed.uri) == curve(whole.uri)


class Killed(BaseException):
    pass


def kill_before(update, patch):
    """Returns the updates that are sampled. No checkpoint is written for the kill."""
    sampled, batch = [], DreamerTrainer._batch

    def sampling(trainer, number):
        if number == update:
            raise Killed
        sampled.append(number)
        return batch(trainer, number)

    patch.setattr(DreamerTrainer, "_batch", sampling)
    return sampled


@pytest.mark.parametrize(
    "source",
    [
        "env.count=4",
        pytest.param("env.id=tests.support.batched:SavingLadders", marks=pytest.mark.slow),
        pytest.param("train.actors={count: 1, max_lag: 0}", marks=pytest.mark.slow),
        pytest.param("agent.xla=true", marks=pytest.mark.slow),
    ],
    ids=["plain", "batched", "actors", "xla"],
)
def test_a_kill_in_a_long_burst_costs_one_checkpoint_interval(run, store, tmp_path, source):
    """Pretraining is updates 0 to 11. A round ends at step 164, before updates 12 to 23."""
    long = (source, "agent={pretrain: 12, train_steps: 12}", "evaluate.every=164", "steps=250")
    whole = run(*long, store=tmp_path / "whole")
    often = (*long, "train={checkpoint_seconds: 1e-9, keep: 2}")
    for update, saved in [(9, 0), (21, 5), (None, 17)]:
        with pytest.MonkeyPatch.context() as patch:
            sampled = kill_before(update, patch)
            with pytest.raises(Killed) if update else contextlib.nullcontext():
                resumed = run(*often)
        assert saved <= sampled[0]
        in_bursts = [path.name for path in store.glob("*/checkpoints/*-u*")]
        assert in_bursts or not update
        doomed = [file.key for file in _unreferenced(stored_run(store, whole.run))]
        assert not any(name in key for name in in_bursts for key in doomed)  # gc keeps them
    assert resumed.exact and resumed.weights_sha256 == whole.weights_sha256
    assert curve(resumed.uri) == curve(whole.uri)
    assert verify(stored_run(store, resumed.run)).problems == []
