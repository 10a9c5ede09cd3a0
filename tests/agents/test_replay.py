import tracemalloc

import numpy as np
import psutil
import pytest
from gymnasium import spaces as gs

from rollyard.agents.replay.buffer import Replay, row_layout
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import open_store
from rollyard.tasks.records import replay_chunks

LAYOUT = {"observation": ((), np.dtype(int)), "action": ((), np.dtype(int))}


def play(replay, steps, lengths=(3, 5)):
    """Environment E shows 1000 E + 100 * episode + age, and pays the age that a step leads to."""
    for time in steps:
        age = np.array([time % length for length in lengths])
        seen = 1000 * np.arange(len(lengths)) + 100 * (time // np.array(lengths)) + age
        row = {"action": age + 1, "reward": age + 1.0, "first": age == 0}
        row |= {"terminated": age + 1 == lengths}
        shown = {"observation": seen, "next_observation": seen + 1}
        replay.add_segment(
            {key: value[None] for key, value in row.items()}
            | {key: {"observation": value[None]} for key, value in shown.items()}
        )
    return replay


@pytest.mark.parametrize("capacity", [1000, 17])
def test_a_sequence_follows_one_environment_and_marks_every_break(capacity):
    rows = play(Replay(LAYOUT, capacity), range(15)).sample(np.random.default_rng(0), 500, 6)
    seen, follows = rows["observation"], ~rows["first"][1:]
    assert (np.diff(seen, axis=0)[follows] == 1).all() and follows.mean() > 0.5
    assert (rows["action"] == seen % 100).all() and (rows["reward"] == seen % 100).all()
    assert rows["first"][seen % 100 == 0].all()
    assert (rows["terminated"] == (seen % 100 == np.where(seen < 1000, 3, 5))).all()
    assert len(np.unique(seen)) == min(capacity, 2 * 15 + 5 + 3)


def test_terminal_rows_of_short_episodes_are_drawn_as_often_as_any():
    rows = play(Replay(LAYOUT, 10_000), range(3000)).sample(np.random.default_rng(0), 2000, 50)
    assert rows["terminated"].mean() == pytest.approx(1600 / 7600, rel=0.02)


def test_chunks_are_written_once_and_restore_what_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(replay_chunks, "_CHUNK_BYTES", 200)
    store, replay, tail, sizes = open_store(tmp_path), Replay(LAYOUT, 100), None, []
    for start in range(0, 90, 15):
        before = set(store.files())
        tail = replay_chunks.save(
            store, "a", play(replay, range(start, start + 15)), tail, lambda: None
        )
        assert before <= set(store.files())
        sizes.append(sum(f.size for f in set(store.files()) - before if "rows" in f.key))
        replay_chunks.remove_before(store, tail.start)
    assert len(set(sizes)) == 1 and len((store / "replay").names()) <= 100 / 38 * 7 + 2

    restored = Replay(LAYOUT, 100)
    restored.load(replay.state() | {"last": replay.state()["last"].copy()})
    replay_chunks.restore(store, restored, tail, lambda: None)
    ours, theirs = (
        play(one, range(90, 93)).sample(np.random.default_rng(1), 200, 9)
        for one in (replay, restored)
    )
    np.testing.assert_equal(ours, theirs)


def test_images_stay_bytes_and_take_memory_only_as_they_come():
    process, image = psutil.Process(), np.ones((100, 64, 64, 3), np.uint8)
    before = process.memory_info().rss
    replay = Replay({"observation": (image.shape[1:], image.dtype)}, 100_000)
    for _ in range(200):
        replay.add_episode({"observation": image, "reward": np.zeros(100)})
    assert process.memory_info().rss - before < 1.2 * 200 * image.nbytes
    assert replay.sample(np.random.default_rng(0), 2, 2)["observation"].dtype == np.uint8


def test_pendulums_rows_take_less_than_a_tenth_more_than_their_own_bytes():
    layout = row_layout(Spaces(gs.Box(-8, 8, (3,)), gs.Box(-2, 2, (1,))))
    tracemalloc.start()
    replay = Replay(layout, 1_000_000)
    replay.add_episode({"reward": np.zeros(201)})
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert taken < 1.1 * 1_000_000 * (3 * 4 + 4 + 4 + 1)


@pytest.mark.parametrize("envs", [63, 64, 128, 300, 40_000])
def test_rows_stay_linked_however_many_lie_between_them(envs):
    replay, restored = (Replay(LAYOUT, 6 * envs) for _ in "ab")
    pieces = list(play(replay, range(6), [3] * envs).pieces(replay.span, 100 * envs))
    restored.load(replay.state())
    for piece in reversed(pieces):
        restored.restore(*piece)
    for one in (replay, restored):
        starts = one.draw_starts(np.random.default_rng(0), 500)
        ends = one.following(starts)
        assert (one.take("observation", ends) == one.take("observation", starts) + 1).all()
        assert (one.take("previous", ends) == starts).all()
