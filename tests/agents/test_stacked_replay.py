"""Frame stacks in the replay: each frame once, and every observation as it was."""

import dataclasses
import tracemalloc

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces as gs
from hypothesis import given, settings
from hypothesis import strategies as st

from rollyard.agents.replay.buffer import Replay, row_layout
from rollyard.agents.replay.demonstrations import Demonstrations
from rollyard.agents.replay.stacked import StackedReplay
from rollyard.agents.replay.transitions import sample_transitions
from rollyard.core.errors import InputError
from rollyard.envs.frame_stacks import FrameStack, stack_in
from rollyard.envs.observations import Leaf
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import open_store
from rollyard.tasks.evaluation.environments import fitting_spaces
from rollyard.tasks.records import replay_chunks
from tests.support.pipelines import DQN, config_of


def spaces_of(*stack):
    spaces = Spaces(gs.Box(0, 255, stack, np.uint8), gs.Discrete(2))
    return dataclasses.replace(spaces, frame_stacks={"observation": FrameStack(*stack)})


def segments(rng, envs, length):
    """Stacks of three, which start with any padding, and now and then jump to other frames."""
    seen, number = np.zeros((envs, 2, 3, 1), np.uint8), 0
    while True:
        rows = []
        for _ in range(length):
            first = rng.random(envs) < (0.2 if number else 1)
            for env in np.flatnonzero(first):
                seen = seen.copy()
                seen[env] = rng.integers(256, size=(2, 3, 1))
                seen[env, :, :2] = [0, seen[env, :, 2:], seen[env, :, :2]][rng.integers(3)]
            after = np.concatenate([seen[:, :, 1:], rng.integers(256, size=(envs, 2, 1, 1))], 2)
            after[rng.random(envs) < 0.1, 0, 0] = 7
            rows.append((seen, seen := after.astype(np.uint8), first, number + np.arange(envs)))
            number += envs
        before, after, first, action = map(np.array, zip(*rows, strict=True))
        steps = {"action": action[..., None], "reward": 0.0 * action, "terminated": action < 0}
        shown = {"observation": {"observation": before}, "next_observation": {"observation": after}}
        yield steps | shown | {"first": first}


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 20), st.integers(24, 90))
def test_every_stack_comes_back_as_it_was_also_after_a_restore(seed, envs, length, capacity):
    rng, spaces = np.random.default_rng(seed), spaces_of(2, 3, 1)
    replay, restored, pieces, truth = *(StackedReplay(spaces, capacity) for _ in "ab"), [], {}
    for segment, _ in zip(segments(rng, envs, length), range(5), strict=False):
        saved = replay.span.stop
        replay.add_segment(segment)
        pieces += replay.pieces(range(max(saved, replay.span.start), replay.span.stop), 200)
        ends = (segment[key]["observation"] for key in ("observation", "next_observation"))
        pairs = np.stack([*ends], axis=2).reshape(-1, 2, 2, 3, 1)
        truth |= dict(zip(segment["action"].ravel(), pairs, strict=True))
    restored.load(replay.state())
    for piece in reversed(pieces):
        restored.restore(*piece)
    ours, theirs = (
        sample_transitions(one, np.random.default_rng(0), 500, 1, 1) for one in (replay, restored)
    )
    np.testing.assert_equal(vars(ours), vars(theirs))
    found = np.stack([ours.observation["observation"], ours.next_observation["observation"]], 1)
    np.testing.assert_array_equal(found, [truth[number] for number in ours.action[:, 0]])
    assert (
        len(np.unique(ours.action))
        >= (~replay.take("first", np.array(replay.span))).sum() - 3 * envs - 1
    )


def stacked_episode(steps, padding):
    frames = np.random.default_rng(0).integers(1, 256, (steps + 4, 84 * 84), np.uint8)
    frames[:3] = frames[3] * padding
    stacks = np.stack([frames[slot : slot + steps + 1] for slot in range(4)], axis=1)
    return {"observation": stacks[:, None], "reward": np.zeros(steps + 1)}


@pytest.mark.parametrize("padding", [0, 1], ids=["zeros", "repeated"])
def test_memory_stays_within_a_tenth_of_one_frame_for_each_row(padding):
    process, episode = psutil.Process(), stacked_episode(19, padding)
    replay = StackedReplay(spaces_of(1, 4, 84 * 84), 100_000)
    replay.add_episode(episode)
    before = process.memory_info().rss
    for _ in range(1000):
        replay.add_episode(episode)
    assert process.memory_info().rss - before < 1.1 * 1000 * 20 * 84 * 84


def test_demonstrations_never_hold_a_frame_twice():
    demonstrations, episode = Demonstrations(spaces_of(1, 4, 84 * 84)), stacked_episode(19, 1)
    steps = {"action": np.zeros(19, int), "reward": np.zeros(19), "terminated": np.zeros(19, bool)}
    tracemalloc.start()
    for _ in range(200):
        demonstrations.add(steps | {"observation": episode["observation"].copy()})
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert taken < 1.1 * 200 * 20 * 84 * 84
    for first in (0, 199 * 20):
        found = demonstrations.replay.take("observation", first + np.arange(20))
        np.testing.assert_array_equal(found, episode["observation"])


def test_a_checkpoint_writes_as_much_when_the_replay_is_a_hundred_times_as_full(tmp_path):
    replay = Replay(row_layout(Spaces(gs.Discrete(2), gs.Discrete(2))), 100_000)
    store, tail, written = open_store(tmp_path), None, []
    for rows in (1000, 50, 100_000, 50):
        replay.add_episode({"reward": np.zeros(rows)})
        before = set(store.files())
        tail = replay_chunks.save(store, "a", replay, tail, lambda: None)
        written.append(sum(file.size for file in set(store.files()) - before))
    assert written[3] == pytest.approx(written[1], rel=0.02)


@pytest.mark.parametrize(
    ("frame", "join", "expected"),
    [
        ((20, 20), lambda frames: np.stack(frames, 1), (1, 4, 400)),
        ((20, 20), lambda frames: np.stack(frames, -1), (400, 4, 1)),
        ((3, 20, 20), lambda frames: np.concatenate(frames, 1), (1, 4, 1200)),
        ((20, 20, 3), lambda frames: np.concatenate(frames, -1), (400, 4, 3)),
        ((4, 20, 20), lambda frames: frames[0], None),
        ((20, 20), lambda frames: 0 * np.stack(frames, 1), None),
    ],
)
def test_a_stack_is_told_by_its_moving_frames(frame, join, expected):
    frames = np.random.default_rng(0).integers(256, size=(9, *frame), dtype=np.uint8)
    episode = join([frames[slot : slot + 6] for slot in range(4)])
    assert stack_in(Leaf((), gs.Box(0, 255, episode.shape[1:], np.uint8)), episode) == expected


def stacked_pictures():
    space = gs.Box(0, 255, (40, 40), np.uint8)
    env = gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda x: np.resize(x.view(np.uint8), space.shape), space
    )
    return gym.wrappers.FrameStackObservation(env, 4)


def test_a_run_stores_the_stack_that_it_has_found_and_counts_one_frame_against_memory():
    sources = [*DQN, f"env.id={__name__}:stacked_pictures"]
    stored = Spaces.from_description(fitting_spaces(config_of(*sources)).describe())
    assert stored.frame_stacks == {"observation": (1, 4, 1600)}
    with pytest.raises(InputError, match="buffer_size: 1,000,000,000 rows of 1,619 bytes"):
        fitting_spaces(config_of(*sources, "agent.buffer_size=1e9"))
