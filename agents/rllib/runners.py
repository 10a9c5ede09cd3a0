"""The tally of what RLlib's own env runners collect."""

import math
from collections.abc import Callable

from rollyard.agents.config import Workers
from rollyard.core.protocols import Arrays, Outcome, State
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.lanes import open_lanes
from rollyard.envs.observations import concatenate
from rollyard.envs.requests import ask, observe
from rollyard.envs.spaces import Spaces


class Runners:
    goal = (math.inf, math.inf)  # an iteration cannot stop for it

    def __init__(self, env: EnvConfig, spaces: Spaces, step: int, workers: Workers) -> None:
        self.factory, self.workers = Factory.of(env), workers
        self.step, self.episodes = step, 0
        self._outcomes: list[Outcome] = []
        with open_lanes(self.factory, 1) as lanes:
            ask(lanes[0], "spaces").require_same(spaces, "the run")
            seeds = (episode_seed(0, Purpose.TRAIN, "probe", index) for index in range(8))
            firsts = [observe(lanes, spaces, [ask(lanes[0], "reset", seed)]) for seed in seeds]
        self.observation: Arrays = concatenate(firsts)

    def add(self, steps: int, outcomes: list[Outcome]) -> None:
        self.step += steps * self.factory.config.action_repeat
        self.episodes += len(outcomes)
        self._outcomes += outcomes

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def state(self) -> State:
        return {"step": self.step, "episodes": self.episodes}

    def load(self, state: State, on_step: Callable[[], None]) -> set[str]:
        self.step, self.episodes = state["step"], state["episodes"]
        return set()
