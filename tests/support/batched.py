"""One task with known answers: as a single environment, and as batched simulators."""

import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

OBSERVATION = spaces.Dict(
    age=spaces.Box(0, 99, (), np.float32),
    rest=spaces.Tuple([spaces.Discrete(99), spaces.Box(0, 1, (1,), np.float32)]),
)
RESET_REWARD = -1000.0


class Ladder(gym.Env):
    """Shows its age, and the age of 2 to 6 at which it terminates. A step pays age + action."""

    observation_space = OBSERVATION
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.top = 0, int(self.np_random.integers(2, 7))
        self.luck = self.np_random.random(1, np.float32)
        return self.observe(), {"age": -1}

    def step(self, action):
        self.age += 1
        info = {"age": self.age} | ({"kpi": {"high": 1}} if self.age == 4 else {})
        return self.observe(), float(self.age + action), self.age == self.top, False, info

    def observe(self):
        return {"age": np.float32(self.age), "rest": (self.top, self.luck)}


def ladders(num_envs, mode, limit=4, is_async=False):
    """Gymnasium's own vector environments."""
    kind = AsyncVectorEnv if is_async else SyncVectorEnv
    makers = [lambda: gym.wrappers.TimeLimit(Ladder(), limit)] * num_envs
    return kind(makers, autoreset_mode=AutoresetMode[mode])


class Ladders(VectorEnv):
    """`Ladder` on arrays, with one generator and reused buffers. Only DISABLED obeys a mask."""

    single_observation_space = OBSERVATION
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, mode="NEXT_STEP", limit=4, fault=""):
        self.num_envs, self.mode, self.limit, self.fault = num_envs, mode, limit, fault
        self.steps = 0
        self.metadata = {} if fault == "undeclared" else {"autoreset_mode": AutoresetMode[mode]}
        self.age, self.top = np.zeros(num_envs, np.float32), np.zeros(num_envs, np.int64)
        self.luck, self.done = np.zeros((num_envs, 1), np.float32), np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        obeys = options and self.mode == "DISABLED" and self.fault != "ignores-mask"
        self.begin(options["reset_mask"] if obeys else np.ones(self.num_envs, bool))
        return self.observe(), {}

    def step(self, actions):
        assert self.mode == "NEXT_STEP" or not self.done.any()
        resetting = self.done.copy()
        self.age += 1
        self.begin(resetting)
        reward = np.where(resetting, RESET_REWARD, self.age + actions)
        if self.fault == "unseeded":
            reward += np.random.random()
        if self.fault == "nan":
            reward[-1] = np.nan
        if self.fault == "shared":
            reward = np.full(self.num_envs, self.np_random.random()) + actions
        self.steps += 1
        if self.fault == "die" and self.steps == 20:
            os._exit(7)
        terminated, truncated = self.age == self.top, self.age == self.limit
        self.done = terminated | truncated
        info = {"age": self.age.copy(), "kpi": {"high": np.ones(self.num_envs)}}
        info["_kpi"] = self.age == 4
        if self.mode == "SAME_STEP" and self.done.any():
            last = {"age": self.age.copy(), "rest": (self.top.copy(), self.luck.copy())}
            if self.fault != "no-final":
                info |= {"final_obs": last, "_final_obs": self.done.copy()}
            self.begin(self.done.copy())
        return self.observe(), reward, terminated, truncated, info

    def begin(self, rows):
        self.age[rows], self.done[rows] = 0, False
        self.top[rows] = self.np_random.integers(2, 7, rows.sum())
        self.luck[rows] = self.np_random.random((rows.sum(), 1))
        if self.fault == "uneven":
            self.top[:] = [2, 98]

    def observe(self):
        return {"age": self.age, "rest": (self.top, self.luck)}


class SavingLadders(Ladders):
    def get_state(self):
        return [self.age, self.top, self.luck, self.done]

    def set_state(self, state):
        self.age, self.top, self.luck, self.done = state


class MaskedLadders(Ladders):
    """Allows one action at each age, and none in an episode's last observation."""

    single_observation_space = spaces.Dict(age=OBSERVATION["age"], can=spaces.MultiBinary(2))

    def step(self, actions):
        assert np.all((actions == self.age % 2) | self.done)
        return super().step(actions)

    def observe(self):
        can = np.eye(2, dtype=np.int8)[self.age.astype(int) % 2]
        return {"age": self.age, "can": can * ~self.done[:, None]}


class DrawnLadders(Ladders):
    """Draws each environment in a grey that shows its luck."""

    def __init__(self, num_envs, render_mode=None):
        super().__init__(num_envs)
        self.render_mode = render_mode

    def render(self):
        return [np.full((16, 16, 3), 255 * luck, np.uint8) for luck in self.luck]


class Older(gym.vector.VectorWrapper):
    """Adds to the age in each observation, and if it `is_thorough` in the last ones too."""

    def __init__(self, env, by=(1,), is_thorough=False):
        super().__init__(env)
        assert isinstance(by, tuple)
        self.by, self.is_thorough = by[0], is_thorough

    def reset(self, **keywords):
        observation, info = self.env.reset(**keywords)
        return self.older(observation), info

    def step(self, actions):
        observation, *rest, info = self.env.step(actions)
        if self.is_thorough and "final_obs" in info:
            info["final_obs"] = self.older(info["final_obs"])
        return self.older(observation), *rest, info

    def older(self, observation):
        return observation | {"age": observation["age"] + self.by}


def always_four(num_envs):
    return Ladders(4)


def without_a_count():
    return Ladders(4)


def normalized_inside(num_envs):
    return gym.make_vec("CartPole-v1", num_envs, "sync", wrappers=[gym.wrappers.NormalizeReward])


def pool(num_envs, **keywords):
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, **keywords)
