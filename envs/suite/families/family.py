"""What the built-in families share."""

import abc
from typing import Any

import gymnasium as gym


class Family(gym.Env[Any, int], abc.ABC):
    """The task is never shown. Unless it is given, here or to `reset`, each episode draws one."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    task_count: int

    def __init__(self, task: int | None = None, render_mode: str | None = None) -> None:
        if task is not None and task not in range(self.task_count):
            raise ValueError(f"task must be from 0 to {self.task_count - 1}; got {task!r}")
        self._usual_task = task
        self.render_mode = render_mode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        task = (options or {}).get("task", self._usual_task)
        self._task = int(self.np_random.integers(self.task_count) if task is None else task)
        return self._start(), {}

    @abc.abstractmethod
    def _start(self) -> Any:
        """Begin an episode of `_task`, and return its first observation."""
