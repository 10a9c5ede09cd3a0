"""Draws from NumPy's and Python's global generators, which a whole process shares."""

import random
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest

from rollyard.envs.portable.builder import EnvBuilder
from rollyard.envs.portable.instance import Instance
from rollyard.envs.portable.unseeded_state import GlobalDraws


class Drawing(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self, draws_in):
        self._draws_in = draws_in
        self._draw("build")

    def reset(self, **_):
        return 0, {}

    def step(self, action):
        self._draw("step")
        return 0, 0.0, False, False, {}

    def _draw(self, place):
        if place == self._draws_in:
            np.random.random()


@pytest.mark.parametrize(("draws_in", "is_unseeded"), [("step", True), ("build", False)])
def test_an_evaluation_during_an_episode_neither_hides_a_draw_nor_adds_one(draws_in, is_unseeded):
    def built():
        return Instance(
            EnvBuilder("drawing", Drawing, [], []), [{"draws_in": draws_in}], None, False
        )

    training = built()
    training.reset({"seed": 0})
    training.step(0)
    built().close()
    training.reset({"seed": 1})
    assert training.draws_unseeded() == is_unseeded


@pytest.mark.parametrize("draw", [random.random, lambda: random.choice("ab")], ids=["C", "Python"])
@pytest.mark.parametrize("is_own", [True, False])
@pytest.mark.parametrize("place", ["reset", "step"])
def test_a_draw_of_another_thread_while_the_environment_waits_is_not_its_own(draw, is_own, place):
    random.seed(0)
    random.random()
    draws = GlobalDraws()
    with ThreadPoolExecutor(1) as other:
        for _ in range(10):
            getattr(draws, place)(lambda: draw() if is_own else other.submit(draw).result())
    assert draws.seen == is_own
