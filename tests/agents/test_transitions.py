import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollyard.agents.replay.buffer import Replay
from rollyard.agents.replay.transitions import sample_transitions

LAYOUT = {"observation": ((), np.dtype(int)), "action": ((), np.dtype(int))}
GOES_ON, TERMINATES, IS_CUT = ".TC"


def filled(*scripts, capacity=1000):
    """A script says how each step of an environment ends. Each shows and pays a new number."""
    replay = Replay(LAYOUT, capacity)
    for time in range(len(scripts[0])):
        replay.add_segment(segment_at(scripts, time))
    return replay


def segment_at(scripts, time):
    """Environment E shows 1000 E + 100 * episode + time, and pays time + 1."""
    episodes = np.array([time - script[:time].count(GOES_ON) for script in scripts])
    seen = (1000 * np.arange(len(scripts)) + 100 * episodes + time)[None]
    return {
        "observation": {"observation": seen},
        "next_observation": {"observation": seen + 1},
        "action": -seen,
        "reward": np.full(seen.shape, time + 1.0),
        "first": np.array([[time == 0 or script[time - 1] != GOES_ON for script in scripts]]),
        "terminated": np.array([[script[time] == TERMINATES for script in scripts]]),
    }


def drawn(replay, n_steps, count=2000):
    """By observation: the reward, the discount and the next observation, at a gamma of 0.5."""
    batch = sample_transitions(replay, np.random.default_rng(0), count, n_steps, 0.5)
    seen, reached = batch.observation["observation"], batch.next_observation["observation"]
    assert (batch.action == -seen).all()
    assert batch.reward.dtype == batch.discount.dtype == np.float32
    rows = set(zip(seen, batch.reward, batch.discount, reached, strict=True))
    assert len(rows) == len(set(seen))
    return {row[0]: row[1:] for row in rows}


def test_a_termination_shortens_the_sum_and_stops_the_bootstrap():
    assert drawn(filled("...T"), 3) == {
        0: (1 + 2 / 2 + 3 / 4, 1 / 8, 3),
        1: (2 + 3 / 2 + 4 / 4, 0, 4),
        2: (3 + 4 / 2, 0, 4),
        3: (4, 0, 4),
    }


def test_a_time_limit_or_a_crash_bootstraps_from_the_episodes_own_last_observation():
    assert drawn(filled(".CT"), 3) == {0: (1 + 2 / 2, 1 / 4, 2), 1: (2, 1 / 2, 2), 102: (3, 0, 103)}


def test_the_newest_row_bootstraps_until_its_episode_goes_on():
    replay = filled("..")
    assert drawn(replay, 2) == {0: (2, 1 / 4, 2), 1: (2, 1 / 2, 2)}
    replay.add_segment(segment_at(["..."], 2))
    assert drawn(replay, 2)[1] == (2 + 3 / 2, 1 / 4, 3)


def test_the_newest_row_never_leads_to_the_oldest():
    assert drawn(filled("." * 7, capacity=3), 3) == {5: (6 + 7 / 2, 1 / 4, 7), 6: (7, 1 / 2, 7)}


def test_environments_are_followed_apart():
    assert drawn(filled("T.", ".T"), 2) == {
        0: (1, 0, 1),
        101: (2, 1 / 2, 102),
        1000: (2, 0, 1002),
        1001: (2, 0, 1002),
    }


def test_steps_of_short_episodes_are_drawn_as_often_as_any():
    replay = filled("T" * 9, "." * 9)
    batch = sample_transitions(replay, np.random.default_rng(0), 90_000, 3, 0.5)
    counts = np.unique(batch.action, return_counts=True)[1]
    assert counts == pytest.approx(np.full(18, 5000), rel=0.05)


@pytest.mark.parametrize("replay", [filled(""), filled("..", "..", capacity=2)])
def test_a_replay_without_a_transition_says_so(replay):
    with pytest.raises(ValueError, match="holds no transition"):
        drawn(replay, 1)


@st.composite
def scripts(draw):
    length = draw(st.integers(1, 9))
    script = st.text([GOES_ON, GOES_ON, TERMINATES, IS_CUT], min_size=length, max_size=length)
    return draw(st.lists(script, min_size=1, max_size=3))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(scripts(), st.integers(1, 4), st.integers(6, 40))
def test_transitions_match_a_plain_loop_also_after_a_restore(scripts, n_steps, capacity):
    replay = filled(*scripts, capacity=capacity)
    pieces = list(replay.pieces(replay.span, 100))
    held = np.concatenate([rows["observation"] for _, rows in pieces])
    expected = {}
    for env, script in enumerate(scripts):
        for time in range(len(script)):
            seen = segment_at(scripts, time)["observation"]["observation"][0, env]
            reward = 0
            for k, ending in enumerate(script[time : time + n_steps], 1):
                reward += 0.5 ** (k - 1) * (time + k)
                if ending != GOES_ON:
                    break
            if seen in held:
                expected[seen] = (reward, 0 if ending == TERMINATES else 0.5**k, seen + k)

    restored = Replay(LAYOUT, capacity)
    restored.load(replay.state())
    for piece in reversed(pieces):
        restored.restore(*piece)
    assert drawn(replay, n_steps, 600) == drawn(restored, n_steps, 600) == expected
