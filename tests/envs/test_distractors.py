import numpy as np
import pytest

from rollyard.envs.config import EnvConfig
from rollyard.envs.suite.distractors import Distractors
from tests.support.pipelines import built_env


def centre_of(mask):
    return np.array([mask.sum(axis=axis) @ (np.arange(16) + 0.5) for axis in (1, 0)]) / mask.sum()


def test_the_mask_is_the_red_square_and_steering_it_to_the_centre_pays():
    env = built_env(EnvConfig(id="Distractors-v0"))
    picture, _ = env.reset(seed=0)
    rewards, truncated = [], False
    while not truncated:
        mask = env.unwrapped.agent_mask()
        assert mask.sum() == pytest.approx(16) and np.all(picture[mask == 1] == (215, 40, 40))
        picture, reward, _, truncated, _ = env.step(np.float32((8 - centre_of(mask)) / 3))
        distance = np.linalg.norm(centre_of(env.unwrapped.agent_mask()) - 8)
        assert reward == pytest.approx(1 - distance / 8)
        rewards.append(reward)
    assert len(rewards) == 25 and sum(rewards) > 23


def test_the_other_squares_move_whatever_the_agent_does():
    def play(count, action):
        env = Distractors(count)
        env.reset(seed=1)
        steps = [(env.step(np.float32(action))[0], env.agent_mask()) for _ in range(30)]
        return map(np.array, zip(*steps, strict=True))

    (up, over_up), (down, over_down) = play(6, [-1, 0]), play(6, [1, 0])
    free = over_up + over_down == 0
    np.testing.assert_array_equal(up[free], down[free])
    always = free[-10:].all(axis=0)
    assert np.ptp(up[-10:, always], axis=0).any()
    alone, over = play(0, [-1, 0])
    assert not np.ptp(alone[:, ~over.any(axis=0)], axis=0).any()


@pytest.mark.parametrize("count", [-1, 2.5, "3", True])
def test_a_count_that_is_no_whole_number_is_refused(count):
    with pytest.raises(ValueError, match="count must be a whole number"):
        Distractors(count)
