"""Schedules, against values worked out by hand."""

import pytest

import rollyard
from tests.support.pipelines import DQN, PPO, SAC, config_of

SHARES = (0, 0.25, 0.5, 0.75, 1, 1.5)


@pytest.mark.parametrize("agent", [PPO, SAC, DQN], ids=["ppo", "sac", "dqn"])
@pytest.mark.parametrize(
    ("schedule", "final", "expected"),
    [
        ("linear", "", [4, 4, 4, 4, 4, 4]),
        ("linear", 2, [4, 3.5, 3, 2.5, 2, 2]),
        ("Cosine", "", [4, 2 + 2**0.5, 2, 2 - 2**0.5, 0, 0]),
        ("cosine", 2, [4, 3 + 0.5**0.5, 3, 3 - 0.5**0.5, 2, 2]),
        ("[[0.5, 8]]", "", [4, 6, 8, 8, 8, 8]),
        ("[[0.5, 8]]", 0, [4, 6, 8, 4, 0, 0]),
        ("[[0, 0], [0.5, 4], [0.5, 1], [1, 2]]", 9, [0, 2, 1, 1.5, 2, 2]),
    ],
)
def test_the_learning_rate_follows_its_schedule(agent, schedule, final, expected):
    keys = [f"agent.schedule.learning_rate={schedule}", f"agent.final_learning_rate={final}"]
    config = config_of(*agent, "agent.learning_rate=4", *keys).agent
    assert [config.schedules(x)["learning_rate"] for x in SHARES] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("cosine", [1, 0.6, 0.2, 0.2, 0.2, 0.2]),
        ("[[0.25, 0.5], [0.75, 0]]", [1, 0.5, 0.25, 0, 0, 0]),
    ],
)
def test_exploration_follows_its_schedule(schedule, expected):
    keys = "agent={exploration_fraction: 0.5, exploration_final_eps: 0.2}"
    config = config_of(*DQN, keys, f"agent.schedule.exploration_rate={schedule}").agent
    assert [config.schedules(x)["exploration_rate"] for x in SHARES] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("learning_rate=step", "must be linear, cosine, or points"),
        ("learning_rate=[0.5, 1]", "must be linear, cosine, or points"),
        ("learning_rate=[[50000, 1e-4]]", "rising shares of `steps`, from 0 to 1"),
        ("learning_rate=[[0.5, -1]]", "at least 0"),
        ("exploration_rate=[[0.5, 2]]", "is a chance"),
        ("gamma=cosine", "unknown key"),
    ],
)
def test_a_schedule_that_makes_no_sense_is_refused(given, message):
    with pytest.raises(
        rollyard.InputError, match=f"agent.schedule.{given.split('=')[0]}.*{message}"
    ):
        config_of(*DQN, f"agent.schedule.{given}")
