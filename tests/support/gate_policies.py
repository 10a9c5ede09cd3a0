"""Policies of known skill, and environments and controllers to judge them with."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from rollyard.infra.stores import open_store
from rollyard.tasks.config.gate import GateSettings
from rollyard.tasks.config.loading import combine, validate_as
from rollyard.tasks.config.merging import merged
from rollyard.tasks.records import array_trees
from rollyard.tasks.records.commits import commit, load, write_files
from rollyard.tasks.records.manifests import WEIGHTS, Snapshot
from rollyard.tasks.records.model_registry import Model
from rollyard.tasks.registry.promotion import find_candidate, promote
from tests.support.environments import Walk

HERE = "tests.support.gate_policies"
# The toy agent's weights, by their mean return on Walk: -32, -24, -17, 1, 9, 17, 23 and 29.
LADDER = [15, 32, 14, 16, 35, 3, 0, 12]
POOR, FAIR, GOOD = LADDER[0], LADDER[3], LADDER[7]
GOOD_TWIN = 18  # other weights, and the same actions


def shelve(store, like, skill, *overrides):
    """The URI of a copy of the toy snapshot `like`, with other weights."""
    manifest = load(open_store(like), Snapshot).manifest
    folder = open_store(store) / "_shelf" / f"{skill}-{len(overrides)}"
    files = write_files(folder, {WEIGHTS: array_trees.pack_arrays({"digest": np.array(skill)})})
    config = merged(manifest.config, combine(["env.metrics={left: mean}", *overrides]))
    return commit(folder, manifest.but(files=files, config=config, run=f"skill-{skill}")).folder.uri


def gate_of(*settings):
    return validate_as(GateSettings, combine(f"gate.{setting}" for setting in settings)).gate


def ask(store, ref, *settings, model="walker", **options):
    opened = open_store(store)
    candidate = find_candidate(str(ref), opened, False)
    return promote(candidate, Model(opened, model), gate_of(*settings), **options)


def rightwards(observation):
    return 2


def leftwards(observation):
    return 0


def off_the_scale(observation):
    return 3


class TiresAfterTen:
    def __init__(self):
        self.steps = 0

    def __call__(self, observation):
        self.steps += 1
        assert self.steps == 1 + round(30 * observation[1])
        return 2 if self.steps <= 10 else 1


class WatchedWalk(Walk):
    """Tells `watcher` of each episode that the gate starts."""

    watcher = None

    def reset(self, *, seed=None, options=None):
        if WatchedWalk.watcher and seed % 4 == 3:
            WatchedWalk.watcher(seed)
        return super().reset(seed=seed)


class StartingLine(Walk):
    """Holds each process until eight have come to the folder in STARTING_LINE."""

    def reset(self, *, seed=None, options=None):
        line, deadline = Path(os.environ["STARTING_LINE"]), time.monotonic() + 300
        (line / str(os.getpid())).touch()
        while len(list(line.iterdir())) < 8:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return super().reset(seed=seed)


class Aim(gym.Env):
    """One shot at `mark`. The gate's episodes are noted in `diary`, and wait on a file `hold`."""

    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gym.spaces.Box(-2, 2, (1,), np.float32)

    def __init__(self, mark, folder=None):
        self.mark, self.folder = mark, folder and Path(folder.removeprefix("in "))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.folder and seed % 4 == 3:
            with (self.folder / "diary").open("a") as diary:
                print(seed, file=diary)
            while (self.folder / "hold").exists():
                time.sleep(0.05)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = -abs(action[0] - self.mark) + 0.1 * self.np_random.normal()
        return np.zeros(1, np.float32), reward, True, False, {}
