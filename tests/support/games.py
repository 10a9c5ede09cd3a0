"""PettingZoo environments whose right answers are known, and controllers for them."""

import numpy as np
from gymnasium import spaces as gs
from pettingzoo import AECEnv, ParallelEnv

from tests.support.pipelines import PPO

GAMES = "tests.support.games"
_BRIEF = ["prefill.steps=20", "steps=400", "evaluate={every: 400, episodes: 2}"]
DEPOT = [*PPO, *_BRIEF, f"env.id={GAMES}:Depot", "agent.final_learning_rate="]
TICTACTOE = [*DEPOT, "env.id=pettingzoo:classic/tictactoe-v3"]
SELF_PLAY = [*TICTACTOE, "agent.self_play={every: 1, pool: 3}"]


class Relay(AECEnv):
    """Agents move in turn. Move n pays n to `a`, 10 n to `b` and 100 n to `c`.

    `b` leaves with move 4, and move 7 is the last. Each agent observes the moves so far.
    """

    metadata = {}
    possible_agents = ["a", "b", "c"]

    def observation_space(self, agent):
        return gs.Box(0, 9, (1,))

    def action_space(self, agent):
        return gs.Discrete(2)

    def observe(self, agent):
        return np.float32([self.moves])

    def state(self):
        return np.float32([-self.moves])

    def reset(self, seed=None, options=None):
        self.agents, self.moves, self.agent_selection = list("abc"), 0, "a"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys("abc", 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in "abc"}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self.moves += 1
        self._cumulative_rewards[agent] = 0
        self.rewards = {one: self.moves * 10 ** "abc".index(one) for one in self.agents}
        self._accumulate_rewards()
        self.agent_selection = "abcacaca"[self.moves]
        self.terminations |= {"b": True} if self.moves == 4 else {}
        self.truncations = dict.fromkeys(self.agents, self.moves == 7)
        return self._deads_step_first()


class Depot(ParallelEnv):
    """Three trucks and a crane, for six steps. `truck_2` joins at step 2, `truck_1` leaves at 3.

    A truck earns 1 for the action of its own number, and its info masks one of the others. The
    crane earns for lifting at a speed of 5. All get a bonus that only `state()` tells.
    """

    metadata = {"render_fps": 5}
    possible_agents = ["truck_0", "crane", "truck_1", "truck_2"]

    def __init__(self, bonus=0.0, render_mode=None):
        self.bonus, self.render_mode = bonus, render_mode

    def observation_space(self, agent):
        if agent == "crane":
            return gs.Discrete(7, start=1)
        return gs.Dict(load=gs.Box(0, 1, (2,)), weight=gs.Box(0, 1, (1,)))

    def action_space(self, agent):
        if agent == "crane":
            return gs.Dict(lift=gs.Discrete(2), speed=gs.Box(0, 10, (1,)))
        return gs.Discrete(3)

    def state(self):
        return {"bonus": self.next_bonus, "time": [self.time]}

    def reset(self, seed=None, options=None):
        self.rng, self.time = np.random.default_rng(seed), 0
        self.agents = self.possible_agents[:3]
        return self._shown(self.agents)

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents), actions
        rewards = {agent: self._reward(agent, action) for agent, action in actions.items()}
        self.time += 1
        shown = [*self.agents, *["truck_2"] * (self.time == 2)]
        terminated = {agent: (agent, self.time) == ("truck_1", 3) for agent in shown}
        truncated = dict.fromkeys(shown, self.time == 6)
        self.agents = [agent for agent in shown if not (terminated[agent] or truncated[agent])]
        observations, infos = self._shown(shown)
        return observations, dict.fromkeys(shown, 0) | rewards, terminated, truncated, infos

    def render(self):
        return np.full((16, 16, 3), 40 * self.time, np.uint8)

    def set_bonus(self, bonus):
        self.bonus = bonus

    def _reward(self, agent, action):
        assert self.action_space(agent).contains(action), action
        if agent == "crane":
            return action["lift"] * (1 - abs(action["speed"][0] - 5) / 5) + self.next_bonus
        assert self.masks[agent][action], "forbidden"
        return float(action == int(agent[-1])) + self.next_bonus

    def _shown(self, agents):
        self.next_bonus = self.bonus * self.rng.normal()
        trucks = [agent for agent in agents if agent != "crane"]
        self.masks = {
            agent: np.arange(3) != (int(agent[-1]) + self.rng.integers(1, 3)) % 3
            for agent in trucks
        }
        observations = {
            agent: {"load": self.rng.random(2, np.float32), "weight": np.float32([0.5])}
            for agent in trucks
        }
        infos = {x: {"action_mask": self.masks[x], "number": int(x[-1])} for x in trucks}
        return observations | {"crane": self.time + 1}, infos | {"crane": {}}


class SavingDepot(Depot):
    """Its bonus grows with every episode, so no replay could bring an episode back."""

    def reset(self, seed=None, options=None):
        self.bonus += 0.1
        return super().reset(seed, options)

    def get_state(self):
        kept = {key: vars(self)[key] for key in ("bonus", "next_bonus", "time", "agents", "masks")}
        return kept | {"rng": self.rng.bit_generator.state}

    def set_state(self, state):
        self.rng.bit_generator.state = state["rng"]
        vars(self).update({key: value for key, value in state.items() if key != "rng"})


class DrawingDepot(Depot):
    """It leaves `np_random` out of its state, as a Gymnasium environment may."""

    rng = property(lambda self: self.np_random, lambda self, x: setattr(self, "np_random", x))

    def get_state(self):
        return {key: vars(self)[key] for key in ("next_bonus", "time", "agents", "masks")}

    def set_state(self, state):
        vars(self).update(state)


class AbruptRelay(Relay):
    def step(self, action):
        super().step(action)
        self.agents = [] if self.moves == 3 else self.agents


class Split(Depot):
    """The crane and the first truck share a reward of 1."""

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        shares = {"truck_0": rewards["truck_0"], "crane": 1 - rewards["truck_0"]}
        return observations, dict.fromkeys(rewards, 0) | shares, *rest


class MaskedRelay(Relay):
    def reset(self, seed=None, options=None):
        super().reset()
        self.infos["c"] = {"action_mask": np.int8([0, 1])}


def own_number(observation, agent):
    return int(agent[-1])


def highest_allowed(observation, action_mask):
    return np.flatnonzero(action_mask)[-1]


class SpeedingUp:
    """A crane with a state of its own."""

    speed = 0

    def __call__(self, observation):
        self.speed += 1
        return {"lift": 1, "speed": [self.speed]}


def first_free(observation):
    return np.flatnonzero(observation["action_mask"])[0]


def blocking(observation):
    """At tic-tac-toe, it wins or blocks where it can, and otherwise prefers the middle."""
    free, board = observation["action_mask"], observation["observation"].reshape(9, 2)
    squares = np.arange(9).reshape(3, 3)
    for marks in board.T:
        for line in (*squares, *squares.T, squares.diagonal(), squares[::-1].diagonal()):
            if marks[line].sum() == 2 and free[line].any():
                return line[free[line].argmax()]
    return next(square for square in (4, 0, 2, 6, 8, 1, 3, 5, 7) if free[square])


def broken(mistake):
    env = Depot()
    if mistake == "no_possible_agents":
        env.possible_agents, env.reset = [], lambda seed: ({}, {})
        env.agents = []
    if mistake == "old_reset":
        env.reset = lambda seed: Depot.reset(env, seed)[0]
    if mistake == "stranger":
        env.reset = lambda seed: (Depot.reset(env, seed), env.agents.append("x"))[0]
    if mistake == "growing_state":
        env.state = lambda: np.zeros(len(env.agents))
    if mistake == "late_mask":
        env.reset = lambda seed: (Depot.reset(env, seed)[0], {})
        env._reward = lambda agent, action: 0
    if mistake == "undeclared_mask":
        env.reset = lambda seed: (
            Depot.reset(env, seed)[0] | {"crane": {"observation": 1, "action_mask": [1, 0]}},
            {},
        )
    if mistake == "reward":
        env._reward = lambda agent, action: [1, 2]
    return env
