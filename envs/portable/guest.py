"""The environment's side of `env.python`: it answers an `Interpreter`."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from ...core.errors import EnvError, InputError
from . import wire
from .descriptions import describe
from .layers import Layers
from .measures import measured
from .recipes import Env, Recipe, find_maker, find_wrappers
from .sources import source_checksums


class Guest:
    _env: Env | None = None

    def look_up(self, name: str, wrappers: Sequence[str]) -> None:
        found = find_wrappers(wrappers)
        self._recipe = Recipe(name, find_maker(name), found)

    def fingerprint(self) -> dict[str, str]:
        return source_checksums(self._recipe)

    def build(
        self, arguments: Sequence[dict[str, Any]], limit: int | None, render: bool
    ) -> dict[str, Any]:
        env = self._env = self._recipe.build(arguments, limit, render)
        layers = self._layers = Layers(env)
        missing: Any = None
        return {
            "observation": describe(getattr(env, "observation_space", missing)),
            "action": describe(getattr(env, "action_space", missing)),
            "render_mode": env.render_mode,
            "render_fps": env.metadata.get("render_fps"),
            "tasks": layers.tasks(),
            "time_limit": layers.time_limit(),
            "can_save_state": layers.can_save_state(),
        }

    def reset(self, keywords: dict[str, Any]) -> Any:
        assert self._env is not None
        observation, _info = self._env.reset(**keywords)
        return observation

    def step(self, action: Any, metrics: Sequence[str]) -> tuple[Any, ...]:
        assert self._env is not None
        observation, reward, terminated, truncated, info = self._env.step(action)
        outcome = float(np.asarray(reward).item()), bool(terminated), bool(truncated)
        return observation, *outcome, {key: measured(info, key) for key in metrics}

    def render(self) -> Any:
        assert self._env is not None
        return self._env.render()

    def get_state(self) -> dict[str, Any]:
        return self._layers.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._layers.set_state(state)

    def close(self) -> None:
        if self._env is not None:
            self._env.close()


def serve(connection: Connection) -> None:
    guest, method = Guest(), None
    while method != "close":
        method, arguments = wire.loads(connection.recv_bytes())
        convert = _refuse_state if method == "get_state" else wire.as_data
        try:
            answer = wire.dumps(("done", getattr(guest, method)(*arguments)), convert)
        except (EnvError, InputError) as error:
            answer = wire.dumps((type(error).__name__, str(error)), str)
        except (Exception, SystemExit):
            answer = wire.dumps(("raised", traceback.format_exc()), str)
        connection.send_bytes(answer)


def _refuse_state(value: Any) -> None:
    raise InputError(
        f"A state holds a {type(value).__name__}, which cannot be saved. get_state may return "
        "numeric arrays, numbers, text and bytes, in dicts, lists and tuples. "
        "Or set env.restore=replay."
    )
