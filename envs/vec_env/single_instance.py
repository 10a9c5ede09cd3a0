"""Lets the `VecEnv`s of a simulator that allows only one instance take turns."""

from collections.abc import Callable
from typing import Any, ClassVar

from rollyard.envs.config import EnvConfig
from rollyard.envs.vec_env.interface import BaseVecEnv


class OpenedOnDemand:
    """Stands in for a `VecEnv`, which it opens when used, after closing any other that is open.

    A `VecEnv` that was closed in this way has lost its episodes, and its owner has to restore them.
    """

    _open: ClassVar["OpenedOnDemand | None"] = None

    def __init__(self, config: EnvConfig, num_envs: int, open_envs: Callable[[], BaseVecEnv]):
        self.config, self.num_envs = config, num_envs
        self._open_envs = open_envs
        self._envs: BaseVecEnv | None = None

    def __getattr__(self, name: str) -> Any:
        if self._envs is None:
            self.close_any()
            self._envs, OpenedOnDemand._open = self._open_envs(), self
        return getattr(self._envs, name)

    @classmethod
    def close_any(cls) -> None:
        if cls._open:
            cls._open.close()

    def close(self) -> None:
        if envs := self._envs:
            self._envs = OpenedOnDemand._open = None
            envs.close()
