"""An environment in another interpreter, as it is called from this one."""

from collections.abc import Sequence
from typing import Any

from rollyard.core.protocols import State
from rollyard.envs.config import EnvConfig
from rollyard.envs.interpreter import Interpreter
from rollyard.envs.portable.file_accesses import Accesses
from rollyard.envs.spaces import rebuild


class Proxy:
    """Stands for the `Instance` there, its `env` and its `layers`.

    Its `info` holds only the keys of `env.metrics`.
    """

    def __init__(
        self, config: EnvConfig, arguments: Sequence[Any], render: bool, kept: Sequence[str]
    ) -> None:
        self.env = self.layers = self
        self._metrics = list(config.metrics)
        self._there = Interpreter(config)
        try:
            facts = self._there.ask("build", arguments, config.time_limit, render, kept)
            self._facts, self.removed, self.kept = facts, facts["removed"], facts["kept"]
            self.observation_space = rebuild(facts["observation"])
            self.action_space = rebuild(facts["action"])
        except BaseException:
            self._there.kill()
            raise
        mode = self.render_mode = facts["render_mode"]
        self.metadata = {"render_modes": [mode] if mode else [], "render_fps": facts["render_fps"]}

    def reset(self, keywords: dict[str, Any]) -> Any:
        return self._there.ask("reset", keywords)

    def step(self, action: Any) -> Any:
        return self._there.ask("step", action, self._metrics)

    def render(self) -> Any:
        return self._there.ask("render")

    def close(self) -> None:
        self._there.close()

    def renew(self) -> str | None:
        kept: str | None = self._there.ask("on_instance", "renew")
        return kept

    def changed_attributes(self) -> dict[str, int]:
        return dict(self._there.ask("on_instance", "changed_attributes"))

    def draws_unseeded(self) -> bool:
        return bool(self._there.ask("on_instance", "draws_unseeded"))

    def accesses(self) -> Accesses:
        report: Accesses = self._there.ask("on_instance", "accesses")
        return report

    def outdated_files(self) -> list[str]:
        return []  # the process is new

    def metered_reward(self) -> float:
        return float(self._there.ask("metered_reward"))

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
