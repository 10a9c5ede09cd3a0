"""An environment in another interpreter, as a Gymnasium environment in this one."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from rollyard.core.protocols import State
from rollyard.envs.config import EnvConfig
from rollyard.envs.interpreter import Interpreter
from rollyard.envs.spaces import rebuild


class Proxy(gym.Env[Any, Any]):
    """Its `info` holds only the keys of `env.metrics`. It also answers for its `Layers` there."""

    def __init__(self, config: EnvConfig, arguments: Sequence[Any], render: bool) -> None:
        self._metrics = list(config.metrics)
        self._there = Interpreter(config)
        try:
            facts = self._facts = self._there.ask("build", arguments, config.time_limit, render)
            self.observation_space = rebuild(facts["observation"])
            self.action_space = rebuild(facts["action"])
        except BaseException:
            self._there.kill()
            raise
        mode = self.render_mode = facts["render_mode"]
        self.metadata = {"render_modes": [mode] if mode else [], "render_fps": facts["render_fps"]}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        told = {} if options is None else {"options": options}
        return self._there.ask("reset", {"seed": seed, **told}), {}

    def step(self, action: Any) -> Any:
        return self._there.ask("step", action, self._metrics)

    def render(self) -> Any:
        return self._there.ask("render")

    def close(self) -> None:
        self._there.close()

    def tasks(self) -> int | None:
        count: int | None = self._facts["tasks"]
        return count

    def time_limit(self) -> int | None:
        limit: int | None = self._facts["time_limit"]
        return limit

    def can_save_state(self) -> bool:
        return bool(self._facts["can_save_state"])

    def get_state(self) -> State:
        return dict(self._there.ask("get_state"))

    def set_state(self, state: State) -> None:
        self._there.ask("set_state", state)
