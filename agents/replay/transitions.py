"""Samples n-step transitions from a replay."""

from dataclasses import dataclass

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
    starts = replay.draw_starts(rng, count)
    ends = replay.following(starts)
    action, reward = replay.take("action", ends), replay.take("reward", ends)
    discount = np.full(count, gamma, np.float32)
    for _ in range(n_steps - 1):
        later = replay.following(ends)
        goes_on, ends = later > ends, later
        reward += np.where(goes_on, discount * replay.take("reward", ends), 0)
        discount[goes_on] *= gamma
    discount[replay.take("terminated", ends)] = 0
    observation, next_observation = (
        {name: replay.take(name, rows) for name in replay.observed} for rows in (starts, ends)
    )
    return Transitions(observation, action, reward, discount, next_observation)
