"""What an environment's layers tell, and restoring them without a replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit

from .normalizers import Meter, PassThroughCheck, normalized_values, without_normalizers

_STATELESS = tuple(
    getattr(gym.wrappers, name)
    for name in (
        "OrderEnforcing",
        "PassiveEnvChecker",
        "TransformAction",
        "TransformObservation",
        "TransformReward",
    )
    if hasattr(gym.wrappers, name)
)


class WrapperStack:
    """The wrappers, outermost first, and then the environment itself."""

    def __init__(self, env: gym.Env[Any, Any], kept: Sequence[str] = ()) -> None:
        """`self.env` is `env` without its normalising wrappers, but for the `kept` ones."""
        try:
            self.env, self.removed, self._meter = without_normalizers(env, kept)
        except BaseException:
            env.close()
            raise
        layers: list[Any] = [self.env]
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        self.all = [layer for layer in layers if not isinstance(layer, (Meter, PassThroughCheck))]
        self.kept = normalized_values(self.all)

    def metered_reward(self) -> float:
        """The rewards below a `NormalizeReward` that was kept, since the last call."""
        assert self._meter
        return self._meter.take_reward()

    def tasks(self) -> int | None:
        counts = (getattr(layer, "task_count", None) for layer in self.all)
        return next((int(n) for n in counts if isinstance(n, (int, np.integer)) and n > 0), None)

    def time_limit(self) -> int | None:
        timers = [layer for layer in self.all if isinstance(layer, TimeLimit)]
        return min((timer._max_episode_steps for timer in timers), default=None)

    def can_save_state(self) -> bool:
        """An unknown wrapper may remember things, as a stack does."""
        return all(
            _offers_state(layer) or isinstance(layer, (TimeLimit, *_STATELESS))
            for layer in self.all
        )

    def get_state(self) -> dict[str, Any]:
        # Few authors would think of the generator that `reset(seed=...)` made, so it is saved here.
        return {
            "layers": [_get(layer) for layer in self.all],
            "random": self.env.unwrapped.np_random.bit_generator.state,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        if len(state["layers"]) != len(self.all):
            raise ValueError("the state was saved with other wrappers")
        for layer, saved in reversed(list(zip(self.all, state["layers"]))):
            if _offers_state(layer):
                layer.set_state(saved)
            elif isinstance(layer, TimeLimit):
                layer._elapsed_steps = saved
        self.env.unwrapped.np_random.bit_generator.state = state["random"]


def _get(layer: Any) -> Any:
    if _offers_state(layer):
        return layer.get_state()
    return layer._elapsed_steps if isinstance(layer, TimeLimit) else None


def _offers_state(layer: object) -> bool:
    return hasattr(type(layer), "get_state") and hasattr(type(layer), "set_state")
