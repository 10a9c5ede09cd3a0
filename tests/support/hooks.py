"""Hooks, and environments that they change."""

import os
import random

import gymnasium as gym
import numpy as np

from tests.support.environments import SavingWalk, Walk


class Windy:
    """A gust adds to the wind, so one that is repeated or left out changes every later step."""

    wind = 0.0

    def gust(self, strength):
        self.wind += strength
        return self.wind

    def step(self, action):
        self.x += self.wind
        return super().step(action)


class WindyWalk(Windy, Walk):
    pass


def windy_batch(num_envs):
    return gym.vector.SyncVectorEnv([WindyWalk] * num_envs)


class SavingWindyWalk(Windy, SavingWalk):
    def get_state(self):
        return super().get_state() | {"wind": self.wind}

    def set_state(self, state):
        super().set_state(state)
        self.wind = state["wind"]


class Gusts:
    """Changes the wind after every update, and by the score after every evaluation."""

    def __init__(self):
        self.events = 0

    def after_update(self, run):
        if str(run.step) == os.environ.get("HOOK_FAILS_AT"):
            run.metrics["no such metric"]
        self.events += 1
        run.record("wind", np.mean(run.call_envs("gust", 1e-3 * self.events) or 0))
        if str(run.step) == os.environ.get("HOOK_FAILS_AFTER_CALL_AT"):
            run.metrics["no such metric"]

    def after_evaluation(self, run):
        self.events += 10
        run.call_envs("gust", -1e-4 * run.metrics["return"])
        run.record("score", run.metrics["evaluation/return"])

    def get_state(self):
        return {"events": self.events}

    def set_state(self, state):
        self.events = state["events"]


class Stop:
    def __init__(self, update=None, evaluation=None):
        self.update, self.evaluation = update, evaluation

    def after_update(self, run):
        if run.metrics["train/updates"] == self.update:
            run.stop("enough")

    def after_evaluation(self, run):
        if run.step == self.evaluation:
            run.stop("good")


class Forgetful:
    updates = 0

    def after_update(self, run):
        self.updates += 1
        run.record("updates", self.updates)


class Remembering:
    """Has no `get_state`, and one attribute that changes."""

    def __init__(self, what):
        self.what, self.passed, self.time_limit = what, set(), 10
        self.levels = iter(range(99)) if what != "generator" else (n for n in range(99))

    def after_update(self, run):
        if self.what == "set":
            self.passed.add(run.step)
        else:
            self.time_limit += next(self.levels) if self.what in ("iterator", "generator") else 1


class Dice:
    def __init__(self, library):
        self.draw = {"numpy": np.random.random, "python": random.random}[library]

    def after_update(self, run):
        run.record("luck", self.draw())


class Misspelt(Stop):
    def after_evaluate(self, run):
        pass


class Caller:
    def after_update(self, run):
        run.call_envs("gust", 1)
