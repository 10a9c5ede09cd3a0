"""Several environments in one subprocess."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from . import env_subprocesses
from .builder import EnvBuilder
from .runner import EnvRunner, RunnerSettings


class RunnerGroup:
    """Runners by their index in the `VecEnv`. The first call to each builds its environment."""

    def __init__(self, builder: EnvBuilder, settings: RunnerSettings) -> None:
        self._builder, self._settings, self._pid = builder, settings, os.getpid()
        self._runners: dict[int, EnvRunner] = {}

    def call(self, method: str, rows: Sequence[tuple[int, Sequence[Any]]]) -> list[Any]:
        """Calls a method of `EnvRunner` for each index and arguments. An error is an answer too."""
        answers = []
        for index, arguments in rows:
            try:
                if index not in self._runners:
                    self._runners[index] = EnvRunner(self._builder, self._settings)
                answers.append(getattr(self._runners[index], method)(*arguments))
            except Exception as error:
                env_subprocesses.exit_if_forked(self._pid, error)
                env_subprocesses.exit_if_asked(method, error)
                answers.append(error)
        return answers

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()
