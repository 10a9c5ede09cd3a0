"""The tally of what RLlib's own env runners collect."""

import math
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rollyard.agents.capabilities import Workers
from rollyard.core.protocols import Arrays, Outcome, State
from rollyard.core.seeds import Purpose, episode_seed
from rollyard.envs import input_paths
from rollyard.envs.config import EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.fingerprint import code_fingerprint
from rollyard.envs.observations import concatenate
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import open_vec_env


class Runners:
    goal = (math.inf, math.inf)  # an iteration cannot stop for it

    def __init__(self, env: EnvConfig, spaces: Spaces, step: int, workers: Workers) -> None:
        self.factory = replace(Factory.of(env, spaces.version), normalized_rewards=True)
        self.workers = workers
        self.step, self.episodes = step, 0
        self._outcomes: list[Outcome] = []
        with open_vec_env(self.factory, 1) as envs:
            envs.spaces.require_same(spaces, "the run")
            seeds = (episode_seed(0, Purpose.TRAIN, "probe", index) for index in range(8))
            firsts = [envs.reset([seed]) for seed in seeds]
            accesses = envs.accesses()
        self.observation: Arrays = concatenate(firsts)
        self._files = input_paths.absolute_checksums(accesses["read"].keys() - accesses["recent"])

    def require_same_environment(self, group: Any) -> None:
        """In RLlib's group of env runners, which may be on other machines."""
        if not self.workers.env_runners:
            return
        factory, files, code = self.factory, self._files, code_fingerprint(self.factory)
        is_pickled = any(name.startswith("__main__:") for name in code)

        def checksums(_runner: Any) -> tuple[str, dict[str, str]]:
            own = {} if is_pickled else code_fingerprint(factory)
            return socket.gethostname(), own | input_paths.absolute_checksums(files)

        for host, found in group.foreach_env_runner(checksums, local_env_runner=False):
            input_paths.require_same_files(code | files, found, f"On the Ray node {host}: ")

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
