"""The environment's side of `env.python`: it answers an `Interpreter`."""

from __future__ import annotations

import os
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from ...core.errors import EnvError, InputError
from . import forks, serialization
from .builder import EnvBuilder, find_maker, find_wrappers
from .checksums import library_checksum
from .instance import Instance
from .measures import measured
from .serialization import describe
from .sources import find_sources, source_checksums


class EnvServer:
    _instance: Instance

    def look_up(self, name: str, wrappers: Sequence[str]) -> None:
        found = find_wrappers(wrappers)
        self._recipe = EnvBuilder(name, find_maker(name), found)

    def fingerprint(self) -> dict[str, str]:
        return source_checksums(self._recipe)

    def source_paths(self) -> dict[str, str]:
        return {name: str(path) for name, path in find_sources(self._recipe).files.items()}

    def library_checksums(self, names: Sequence[str]) -> dict[str, str]:
        return {name: library_checksum(name) for name in names}

    def build(
        self, arguments: Sequence[dict[str, Any]], limit: int | None, render: bool, kept: list[str]
    ) -> dict[str, Any]:
        self._instance = Instance(self._recipe, arguments, limit, render, kept)
        env, layers = self._instance.env, self._instance.layers
        missing: Any = None
        return {
            "observation": describe(getattr(env, "observation_space", missing)),
            "action": describe(getattr(env, "action_space", missing)),
            "render_mode": env.render_mode,
            "render_fps": env.metadata.get("render_fps"),
            "tasks": layers.tasks(),
            "time_limit": layers.time_limit(),
            "can_save_state": layers.can_save_state(),
            "removed": layers.removed,
            "kept": layers.kept,
        }

    def reset(self, keywords: dict[str, Any]) -> Any:
        return self._instance.reset(keywords)

    def step(self, action: Any, metrics: Sequence[str]) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self._instance.step(action)
        outcome = float(np.asarray(reward).item()), bool(terminated), bool(truncated)
        return observation, *outcome, {key: measured(info, key) for key in metrics}

    def metered_reward(self) -> float:
        return self._instance.layers.metered_reward()

    def render(self) -> Any:
        return self._instance.env.render()

    def get_state(self) -> dict[str, Any]:
        return self._instance.layers.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._instance.layers.set_state(state)

    def on_instance(self, method: str, *arguments: Any) -> Any:
        """For the methods of `Instance` that take and return plain values."""
        return getattr(self._instance, method)(*arguments)

    def close(self) -> None:
        if hasattr(self, "_instance"):
            self._instance.close()


def serve(connection: Connection) -> None:
    server, method, pid = EnvServer(), None, os.getpid()
    while method != "close":
        method, arguments = serialization.loads(connection.recv_bytes())
        convert = _refuse_state if method == "get_state" else serialization.as_data
        try:
            answer = serialization.dumps(("done", getattr(server, method)(*arguments)), convert)
        except (EnvError, InputError) as error:
            forks.exit_if_forked(pid, error)
            answer = serialization.dumps((type(error).__name__, str(error)), str)
        except (Exception, SystemExit) as error:
            forks.exit_if_forked(pid, error)
            answer = serialization.dumps(("raised", traceback.format_exc()), str)
        connection.send_bytes(answer)


def _refuse_state(value: Any) -> None:
    raise InputError(
        f"A state holds a {type(value).__name__}, which cannot be saved. get_state may return "
        "numeric arrays, numbers, text and bytes, in dicts, lists and tuples. "
        "Or set env.restore=replay."
    )
