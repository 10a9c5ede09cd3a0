"""Small environments whose right answers are known."""

import copy
import os
import signal
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Meter:
    """Counts this process's training steps, and can run a hook at one of them."""

    steps = 0
    hooks = {}

    @classmethod
    def count(cls):
        cls.steps += 1
        if path := os.environ.get("METER_FILE"):
            with open(path, "ab") as file:  # noqa: PTH123
                file.write(b".")
        if hook := cls.hooks.pop(cls.steps, None):
            return hook()
        return None


class Walk(gym.Env):
    """Drift along a line until the edge or the time limit. Its steps are metered."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length=30, scale=1.0, render_mode=None, **_unused):
        self.length, self.scale, self.render_mode = length, scale, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.training = seed is not None and seed % 4 == 0
        self.x, self.age = self.np_random.normal(), 0
        return self.observe(), {}

    def step(self, action):
        self.x += 0.3 * (action - 1) + 0.2 * self.np_random.normal()
        self.age += 1
        info = {"success": self.x > 1, "left": int(action == 0)}
        truncated = self.length is not None and self.age >= self.length
        terminated = self.length is not None and abs(self.x) > 3
        step = [self.observe(), self.scale * self.x, terminated, truncated, info]
        for index, value in ((self.training and Meter.count()) or {}).items():
            step[index] = value
        return tuple(step)

    def observe(self):
        return np.array([self.x, self.age / 30], np.float32)

    def render(self):
        return np.full((21, 33, 3), 8 * self.age % 256, np.uint8)


class WatchedWalk(Walk):
    """Notes the seeds of this process's episodes, and can run a hook as one of them starts."""

    seeds, hooks = [], {}

    def reset(self, *, seed=None, options=None):
        note_seed(seed)
        return super().reset(seed=seed)


def note_seed(seed):
    """Outside the class, whose own attributes would count as state that outlives an episode."""
    WatchedWalk.seeds.append(seed)
    WatchedWalk.hooks.pop(seed, lambda: None)()


class SavingWalk(Walk):
    def get_state(self):
        return {"place": (self.x, np.int16(self.age)), 7: b"bytes"}

    def set_state(self, state):
        assert state[7] == b"bytes" and isinstance(state["place"], tuple)
        self.x, self.age = state["place"][0], int(state["place"][1])


class UnsavableWalk(SavingWalk):
    def get_state(self):
        return object()


class ForgetfulWalk(SavingWalk):
    def set_state(self, state):
        self.x = state["place"][0]


class MisfitWalk(SavingWalk):
    def set_state(self, position, velocity):
        pass


class CurriculumWalk(SavingWalk):
    """Pays more with every episode. All are equally long, so all environments end together."""

    def __init__(self):
        super().__init__(length=5, scale=0)

    def reset(self, **keywords):
        self.scale += 1
        return super().reset(**keywords)

    def get_state(self):
        return super().get_state() | {"scale": self.scale}

    def set_state(self, state):
        super().set_state(state)
        self.scale = state["scale"]


class GlobalWalk(Walk):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        self.x += np.random.normal()
        return super().step(action)


class SeedlessWalk(Walk):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.np_random = np.random.default_rng()
        return self.observe(), {}


class BrittleWalk(Walk):
    """Raises at the third step of the episode with one seed, the first `times` times."""

    def __init__(self, seed, times):
        super().__init__()
        self.brittle_seed, self.times = seed, times

    def step(self, action):
        if self.np_random_seed == self.brittle_seed and self.age == 2 and self.times:
            self.times -= 1
            raise ValueError("that action is illegal here")
        return super().step(action)


class BlindWalk(Walk):
    def __init__(self):
        super().__init__()


class AbortingWalk(Walk):
    def render(self):
        os.kill(os.getpid(), signal.SIGKILL)


class LoggingWalk(Walk):
    def __init__(self, log, at):
        super().__init__()
        self.log, self.at = log, at

    def step(self, action):
        if self.age == self.at:
            with open(self.log, "a") as file:  # noqa: PTH123
                file.write("step\n")
        return super().step(action)


class ChattyWalk(Walk):
    def __init__(self):
        super().__init__()
        print("python says hello")
        os.write(1, b"C says hello\n")


class HeldWalk(Walk):
    """Training crawls while the file HOLD_FILE exists."""

    def step(self, action):
        if self.training and os.path.exists(os.environ.get("HOLD_FILE", "")):  # noqa: PTH110
            time.sleep(0.03)
        return super().step(action)


class Faulty(Walk):
    """Misbehaves at an instance's 20th training step, in a thread or a subprocess too."""

    def __init__(self, fault, secret=""):
        super().__init__()
        self.fault, self.secret, self.steps = fault, secret, 0

    def step(self, action):
        self.steps += self.training
        if self.steps == 20:
            if self.fault == "hang":
                time.sleep(3600)
            if self.fault == "exit":
                raise SystemExit
            if self.fault == "die":
                os._exit(7)
            raise ValueError(f"cannot reach {self.secret}")
        return super().step(action)


class Shop(Walk):
    """Its rewards depend on the order of `prices`, and of any further arguments."""

    def __init__(self, prices=None, length=30, **more):
        first, *_ = [*(prices or {}).values(), *more.values(), 1.0]
        super().__init__(length, scale=first)


class Garbled(Faulty):
    """It prints and then raises text that PostgreSQL or UTF-8 cannot hold."""

    def __init__(self):
        super().__init__("raise", secret="raw \0 \udcff bytes")

    def step(self, action):
        if self.steps == 19:
            print(f"first\n{self.secret}\nlast")
        return super().step(action)


class RankedWalk(Walk):
    """With RANK_FAULT=RANK@HOW@N, that rank misbehaves at its Nth training step."""

    def step(self, action):
        rank = os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK")
        assert rank is None or "prefect" not in sys.modules
        faulty, how, number = os.environ.get("RANK_FAULT", "@@").split("@")
        if rank == faulty and self.training and Meter.steps + 1 == int(number):
            print("a crack shows")
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if how == "hang":
                time.sleep(3600)
            raise ValueError("the axle broke")
        return super().step(action)


class Targets(gym.Env):
    """A family with continuous actions: the task says which sign pays. Episodes end at random."""

    task_count = 2
    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = (-1, 1)[(options or {}).get("task", 0)]
        self.left = self.np_random.integers(9, 12)
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.ones(1, np.float32), self.sign * action[0], self.left == 0, False, {}


class Constant(gym.Env):
    """One state and a reward of 1, for five steps."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, ending):
        self.ending = ending

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.age += 1
        over = self.age == 5
        flags = (over and self.ending == "terminated", over and self.ending == "truncated")
        return np.ones(1, np.float32), 1.0, *flags, {}


def _picture(shape, dtype=np.uint8, high=255):
    return spaces.Box(0, high, shape, dtype)


OBSERVATIONS = {
    "vector": spaces.Box(-1, 1, (3,)),
    "scalar": spaces.Box(-np.inf, np.inf, (), np.float64),
    "matrix": spaces.Box(-5, np.inf, (2, 3)),
    "whole": spaces.Box(-3, 2**62, (2,), np.int64),
    "discrete": spaces.Discrete(4, start=-2),
    "multi": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-1, 5]]),
    "binary": spaces.MultiBinary([2, 2]),
    "image": _picture((36, 40, 3)),
    "nested": spaces.Dict(
        [
            ("z", spaces.Tuple([spaces.Discrete(3), spaces.Dict(b=spaces.Box(0, 1, (2,)))])),
            ("grey", _picture((9, 8))),
            ("planes", _picture((3, 10, 10), np.float32, 1)),
            ("frames", _picture((2, 8, 8, 3))),
        ]
    ),
}
ACTIONS = {
    "discrete": spaces.Discrete(3, start=5),
    "multi": spaces.MultiDiscrete([[2, 4]], start=[[-1, 3]]),
    "binary": spaces.MultiBinary(3),
    "box": spaces.Box(np.float32([[0, -9], [2, 2]]), np.float32([[0.1, 9], [2, 50]])),
    "scalar": spaces.Box(-2, 2, (), np.float64),
    "open": spaces.Box(np.float32([-np.inf, 10, -np.inf]), np.float32([np.inf, np.inf, -4])),
    "whole": spaces.Box(-2, 7, (2,), np.int32),
}
UNSUPPORTED = {
    "text": spaces.Dict(name=spaces.Text(5)),
    "huge": spaces.Discrete(10**9),
}


class Spaced(gym.Env):
    """Shows samples of any space, and insists on actions that are in its own and not masked."""

    def __init__(self, observation="vector", action="discrete", mask=None):
        self.observation_space = copy.deepcopy((UNSUPPORTED | OBSERVATIONS)[observation])
        self.action_space = (UNSUPPORTED | ACTIONS)[action]
        self.mask = mask
        if mask:
            legal = spaces.Dict(now=spaces.MultiBinary(len(mask)))
            self.observation_space = spaces.Dict(seen=self.observation_space, legal=legal)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        space = self.action_space
        assert space.contains(np.asarray(action)), action
        if self.mask and isinstance(space, spaces.MultiBinary):
            assert all(self.mask[i] for i in np.flatnonzero(action))
        elif self.mask:
            chosen = np.ravel(action - space.start)
            assert all(self.mask[i] for i in chosen + [0, 2][: len(chosen)])
        self.age += 1
        return self.observe(), float(np.sum(action)), self.age == 6, False, {}

    def observe(self):
        sample = self.observation_space.sample()
        if self.mask:
            sample["legal"]["now"] = np.int8(self.mask) * (self.age < 6)
        return sample


class SpacedFamily(Spaced):
    task_count = 2


class Bonus(gym.Wrapper):
    def __init__(self, env, amount=1.0):
        super().__init__(env)
        self.amount = amount

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + self.amount, *rest


class BlindOnOddSeeds(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=seed)
        return observation * (np.nan if seed % 2 else 1), info


def not_an_environment():
    return "sorry"


class Lamp(gym.Env):
    """A picture whose brightness the action sets."""

    observation_space = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    action_space = spaces.Box(0, 4, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.zeros((8, 8, 3), np.uint8), {}

    def step(self, action):
        self.age += 1
        return np.full((8, 8, 3), 60 * action[0], np.uint8), action[0], False, self.age == 5, {}
