"""Environments with Dict and Tuple actions, and with masks from each source."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces as gs

MODULE = __name__
NESTED = gs.Dict(
    [
        ("speed", gs.Box(5, 15, (2,))),
        ("arm", gs.Tuple([gs.MultiDiscrete([2, 3], start=[4, -1]), gs.Box(0, 9, (1,), np.int32)])),
        ("gear", gs.Discrete(3, start=7)),
        ("lamps", gs.MultiBinary(2)),
    ]
)
ACTIONS = {
    "mixed": NESTED,
    "discrete": gs.Dict([(key, NESTED[key]) for key in ("lamps", "gear")]),
    "boxes": gs.Tuple([NESTED["speed"], NESTED["arm"][1]]),
}
BY_PART = "{gear: can.gear, arm.0: can.arm.0, lamps: can.lamps}"


class Shop(gym.Env):
    """Order what the cue shows, at a price of 8 or 12. The best return is 10, and chance 3.6."""

    observation_space = gs.Dict(cue=gs.Box(0, 1, (2,)), can_order=gs.MultiBinary(3))
    action_space = gs.Dict(order=gs.Discrete(3), price=gs.Box(5, 15, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        assert action["order"] != 2
        miss = abs(action["price"][0] - 8 - 4 * self.cue) / 10
        reward = float((action["order"] == self.cue) * (1 - miss))
        self.age += 1
        return self.observe(), reward, self.age == 10, False, {}

    def observe(self):
        self.cue = int(self.np_random.integers(2))
        return {"cue": np.eye(2, dtype=np.float32)[self.cue], "can_order": np.int8([1, 1, 0])}


class Robot(gym.Env):
    """Draws new masks at every step, and insists on actions that are in its space and allowed.

    The masks are in the observation and in `info`, both as `can`, nested as the actions are.
    """

    task_count = 2

    def __init__(self, action="mixed", masked=True):
        self.action_space, self.masked = ACTIONS[action], masked
        can = gs.Dict(
            gear=gs.MultiBinary(3), arm=gs.Tuple([gs.MultiBinary(5)]), lamps=gs.MultiBinary(2)
        )
        self.observation_space = gs.Dict(x=gs.Box(-9, 9, (2,)), can=can)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        if self.masked:
            assert is_allowed(action, self.can), (action, self.can)
        self.age += 1
        observation, info = self.observe()
        reward = float(gs.flatten(self.action_space, action).sum())
        return observation, reward, self.age == 6, False, info if self.age < 6 else {}

    def observe(self):
        def one_off(size):
            return np.int8(np.arange(size) != self.np_random.integers(size))

        arm = np.concatenate([one_off(2), one_off(3)])
        self.can = {"gear": one_off(3), "arm": (arm,), "lamps": one_off(2)}
        x = self.np_random.uniform(-9, 9, 2).astype(np.float32)
        return {"x": x, "can": self.can}, {"can": self.can, "kpi": {"age": self.age}}


def robots(num_envs):
    return gym.vector.SyncVectorEnv([Robot] * num_envs)


def is_allowed(action, can):
    first, second = action["arm"][0] - [4, -1] if "arm" in action else (None, None)
    arm = first is None or (can["arm"][0][first] and can["arm"][0][2 + second])
    return arm and can["gear"][action["gear"] - 7] and all(action["lamps"] <= can["lamps"])


class MethodRobot(Robot):
    """Gives its masks as sb3-contrib takes them: flat, with two entries for each switch."""

    def action_masks(self):
        assert self.age < 6, "the episode is over"
        lamps = [flag for may_be_on in self.can["lamps"] for flag in (1, may_be_on)]
        return np.concatenate([self.can["arm"][0], self.can["gear"], lamps]).astype(bool)


class Cards(gym.Env):
    """An environment as sb3-contrib's users write it, whose mask is whatever it is given."""

    observation_space = gs.Box(0, 1, (1,))
    action_space = gs.Discrete(3)

    def __init__(self, mask=(False, True, False)):
        self.mask = mask

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action), False, True, {}

    def action_masks(self):
        return self.mask


class PropertyCards(Cards):
    @property
    def action_masks(self):
        return self.dealt

    def reset(self, **keywords):
        self.dealt = [0, 0, 1]
        return super().reset(**keywords)


class Mission(gym.Env):
    """Shows texts, as MiniGrid does."""

    pair = gs.Tuple([gs.Text(9), gs.Discrete(4)])
    observation_space = gs.Dict(mission=gs.Text(9), pair=pair, x=gs.Box(0, 1, (1,)))
    action_space = gs.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"mission": "go", "pair": ("left", 3), "x": np.ones(1, np.float32)}, {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}
