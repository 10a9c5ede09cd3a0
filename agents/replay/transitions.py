"""Samples n-step transitions from a replay."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rollyard.agents.replay.buffer import Replay
from rollyard.core.protocols import Array, Arrays


@dataclass(frozen=True)
class Transitions:
    """Every array is `[count, ...]`. The target is `reward + discount * V(next_observation)`."""

    observation: Arrays
    action: Array
    reward: Array
    """The discounted sum of the rewards of k steps."""
    discount: Array
    """gamma^k, or 0 where the episode has terminated."""
    next_observation: Arrays
    """The observation k steps later."""


def sample_transitions(
    replay: Replay, rng: np.random.Generator, count: int, n_steps: int, gamma: float
) -> Transitions:
    """Return transitions that start at random steps. The replay must hold at least one.

    k is `n_steps`, or less where an episode has no further step: it has ended, was dropped, or is
    still being played. Only a termination stops the bootstrap.
    """
    paths = draw_paths(replay, rng, count, n_steps)
    reward, terminated = (replay.take(name, paths[1:]) for name in ("reward", "terminated"))
    return transitions_along(replay, paths, reward, terminated, gamma)


def draw_paths(replay: Replay, rng: np.random.Generator, count: int, n_steps: int) -> Array:
    """Return rows `[n_steps + 1, count]` that follow each other. An episode's last is repeated."""
    paths = [replay.draw_starts(rng, count)]
    for _ in range(n_steps):
        paths.append(replay.following(paths[-1]))
    return np.array(paths)


def transitions_along(
    replay: Replay, paths: Array, reward: Array, terminated: Array, gamma: float
) -> Transitions:
    """Sum up paths whose steps have this `reward` and `terminated`, both `[n_steps, count]`."""
    is_step = paths[1:] > paths[:-1]
    is_step[1:] &= ~np.logical_or.accumulate(terminated[:-1])
    k, columns = is_step.sum(axis=0), np.arange(paths.shape[1])
    powers = (gamma ** np.arange(len(paths))).astype(np.float32)
    ends = paths[k, columns]
    return Transitions(
        observation={name: replay.take(name, paths[0]) for name in replay.observed},
        action=replay.take("action", paths[1]),
        reward=(powers[:-1, None] * reward * is_step).sum(axis=0),
        discount=powers[k] * ~terminated[k - 1, columns],
        next_observation={name: replay.take(name, ends) for name in replay.observed},
    )


def interleaved(even: Transitions, odd: Transitions) -> Transitions:
    """Return the rows of both in turns. `even` has as many as `odd`, or one more."""

    def of(first: Any, second: Any) -> Any:
        if isinstance(first, dict):
            return {name: of(first[name], second[name]) for name in first}
        rows = np.empty((len(first) + len(second), *first.shape[1:]), first.dtype)
        rows[0::2], rows[1::2] = first, second
        return rows

    return Transitions(**of(vars(even), vars(odd)))
