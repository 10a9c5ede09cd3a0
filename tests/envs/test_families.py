"""The built-in families, against returns that follow from their definitions."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from benchmarks.hierarchies import fourrooms_optimum
from rollyard.envs.suite import families

families.register()


def mean_return(name, task, act, episodes):
    env, total = gym.make(name), 0
    for seed in range(episodes):
        (seen, _), over = env.reset(seed=seed, options={"task": task}), False
        while not over:
            seen, reward, _, over, _ = env.step(act(seen))
            total += reward
    return total / episodes


def towards(goal):
    def act(seen):
        way = seen[2 + 2 * goal :][:2] - seen[:2]
        axis = np.abs(way).argmax()
        return 1 + 2 * axis + (way[axis] < 0)

    return act


@pytest.mark.parametrize(("task", "goal", "expected"), [(0, 0, 43.8), (1, 1, 43.8), (0, 1, 2.3)])
def test_only_the_tasks_goal_pays(task, goal, expected):
    found = mean_return("MovementBandits-v0", task, towards(goal), 600)
    assert found == pytest.approx(expected, abs=0.8)


@pytest.mark.parametrize(("task", "expected"), list(enumerate([97.24, 37.28, 37.88, 94.53])))
def test_one_subpolicy_can_earn_a_goals_best_return_in_the_four_rooms(task, expected):
    best, earned, actions = fourrooms_optimum(families.GOALS[task])
    assert [best, earned] == pytest.approx([expected] * 2, abs=0.01)
    played = mean_return("Fourrooms-v0", task, actions.__getitem__, 200)
    assert played == pytest.approx(expected, abs=1)


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("name", ["MovementBandits-v0", "Fourrooms-v0"])
def test_they_are_gymnasium_environments(name):
    check_env(gym.make(name, render_mode="rgb_array").unwrapped)
