"""Asks a goal-conditioned environment for the rewards of other goals than an episode's own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core.errors import InputError

if TYPE_CHECKING:
    from ...core.protocols import Array


def goal_outcomes(
    layers: Sequence[Any], achieved: Array, desired: Array
) -> tuple[Array, Array | None]:
    """Calls `compute_reward`, and any `compute_terminated`, of the outermost layer that has it."""
    reward, terminated = (_method(layers, f"compute_{name}") for name in ("reward", "terminated"))
    if reward is None:
        raise InputError(
            "agent.her: the environment has no compute_reward(achieved_goal, desired_goal, info)."
        )
    rewards = _for_each_row(reward, achieved, desired).astype(np.float32)
    if not np.isfinite(rewards).all():
        raise InputError("agent.her: compute_reward gave a number that is not finite.")
    ends = None if terminated is None else _for_each_row(terminated, achieved, desired) != 0
    return rewards, ends


def _method(layers: Sequence[Any], name: str) -> Callable[..., Any] | None:
    return next((getattr(x, name) for x in layers if callable(getattr(x, name, None))), None)


def _for_each_row(method: Callable[..., Any], achieved: Array, desired: Array) -> Array:
    """Many such methods take one goal only. They raise on a batch, or give one answer for it."""
    count = size = len(achieved)
    while size in achieved.shape[1:]:  # or answers along the wrong axis would look right
        size += 1
    rows = np.arange(size) % count
    with contextlib.suppress(Exception):  # a real fault is raised again below
        answers = method(achieved[rows], desired[rows], [{}] * size)
        return np.asarray(answers, np.float64).reshape(size)[:count]
    pairs = zip(achieved.copy(), desired.copy())
    return np.array([method(*pair, {}) for pair in pairs], np.float64).reshape(count)
