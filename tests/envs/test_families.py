"""The built-in families, against returns that follow from their definitions."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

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


def test_the_best_returns_in_the_four_rooms():
    moves = np.zeros((104, 4, 104))
    for cell, action in np.ndindex(104, 4):
        if (moved := families.NEIGHBOURS[cell][action]) is None:
            moves[cell, action, cell] = 1
            continue
        free = [other for other in families.NEIGHBOURS[moved] if other is not None]
        moves[cell, action, [moved, *free]] = [2 / 3, *[1 / 3 / len(free)] * len(free)]
    for task, expected in enumerate([97.24, 37.28, 37.88, 94.53]):
        value = np.zeros(104)
        for _ in range(100):
            worth = moves @ (value + (np.arange(104) == families.GOALS[task]))
            value = worth.max(axis=1)
        assert value[families.START] == pytest.approx(expected, abs=0.01)
        played = mean_return("Fourrooms-v0", task, worth.argmax(axis=1).__getitem__, 200)
        assert played == pytest.approx(expected, abs=1)


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("name", ["MovementBandits-v0", "Fourrooms-v0"])
def test_they_are_gymnasium_environments(name):
    check_env(gym.make(name, render_mode="rgb_array").unwrapped)
