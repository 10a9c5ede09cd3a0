"""Recording episodes, and playing their actions again to see whether anything has changed.

This notices a change of any origin, such as in a variable, a server, or a file that native code
reads, provided that it alters one of the recorded steps.
"""

import functools
import math
import time
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypedDict

import numpy as np

from rollyard.core.protocols import Array, Arrays, BatchPolicy
from rollyard.core.seeds import generator
from rollyard.envs.requests import ask, observe
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import Lane

_ROUNDING = 1e-5


class RecordedEpisode(TypedDict):
    """It holds no observation, so it stays small. Row 0 of the last two arrays is the reset's."""

    seed: int
    task: int | None
    action: Array
    """`[time, ...]`, in the environment's own space."""
    has_ended: bool
    """Whether the environment is known to have ended it at the last action."""
    checksums: Array
    """`[time + 1]`, of each observation with its reward and whether the episode terminated."""
    sums: Array
    """`[time + 1, 2]`: the reward, and a weighted sum of the observation. They tell rounding."""


class Difference(NamedTuple):
    seed: int
    step: int
    found: int
    """The checksum of what came instead."""
    is_rounding: bool
    is_random: bool = False
    """Whether a second replay differed from the first, so that nothing need have changed."""

    def __str__(self) -> str:
        place = f"step {self.step:,}" if self.step else "the reset"
        return f"{place} of the episode with seed {self.seed}"


def recorded(seed: int, steps: Arrays, spaces: Spaces) -> RecordedEpisode:
    """From an `Episode`'s `steps`."""
    rewards, ends = [0.0, *steps["reward"].tolist()], [False, *steps["terminated"].tolist()]
    rows = [
        _summary([steps[leaf.name][row] for leaf in spaces.leaves], reward, ends[row])
        for row, reward in enumerate(rewards)
    ]
    return _episode(
        seed, int(steps["task"]) if "task" in steps else None, steps["action"], rows, False
    )


def record(
    lane: Lane,
    spaces: Spaces,
    policy: BatchPolicy,
    seed: int,
    task: int | None,
    goes_on: Callable[[], bool],
) -> RecordedEpisode:
    """An episode in a new environment, for as long as `goes_on` says after each step."""
    ask(lane, "renew")
    ask(lane, "set_task", task)
    rng, memory = generator(seed, "act"), policy.initial_state(1)
    observation = observe([lane], spaces, [ask(lane, "reset", seed)])
    actions, rows = [], [_summary(_leaves(observation, spaces), 0.0, False)]
    while True:
        chosen, memory = policy.act(observation, memory, rng, False)
        actions.append(spaces.actions.to_env(chosen)[0])
        seen, reward, terminated, truncated, _ = ask(lane, "step", actions[-1])
        observation = observe([lane], spaces, [seen], [0] if terminated or truncated else [])
        rows.append(_summary(_leaves(observation, spaces), reward, terminated))
        if not goes_on() or terminated or truncated:
            return _episode(seed, task, np.array(actions), rows, terminated or truncated)


def first_difference(
    lane: Lane,
    spaces: Spaces,
    episodes: Iterable[RecordedEpisode],
    on_step: Callable[[], None],
    seconds: float = math.inf,
) -> Difference | None:
    """Each episode is played in a new environment. What `seconds` do not reach is not compared."""
    deadline = time.monotonic() + seconds
    for episode in episodes:
        ask(lane, "renew")
        if first := _replay(lane, spaces, episode, on_step, deadline):
            ask(lane, "renew")
            second = _replay(lane, spaces, episode, on_step, time.monotonic() + 2 * seconds)
            return first._replace(is_random=second != first)
        if time.monotonic() > deadline:
            break
    return None


def depends_on_earlier_episodes(
    lane: Lane, spaces: Spaces, episodes: Iterable[RecordedEpisode], on_step: Callable[[], None]
) -> bool:
    """Whether episodes that repeat in new environments differ when one environment plays all."""
    return any(_replay(lane, spaces, episode, on_step, math.inf) for episode in episodes)


def _replay(
    lane: Lane,
    spaces: Spaces,
    episode: RecordedEpisode,
    on_step: Callable[[], None],
    deadline: float,
) -> Difference | None:
    ask(lane, "set_task", episode["task"])
    seen, reward, terminated, truncated = ask(lane, "reset", episode["seed"]), 0.0, False, False
    for row, expected in enumerate(episode["checksums"].tolist()):
        if truncated:  # sooner than it was
            return Difference(episode["seed"], row - 1, 0, False)
        if row:
            seen, reward, terminated, truncated, _ = ask(lane, "step", episode["action"][row - 1])
        on_step()
        observation = observe([lane], spaces, [seen], over=[0])
        found, sums = _summary(_leaves(observation, spaces), reward, terminated)
        if found != expected:
            old = episode["sums"][row]
            is_close = np.allclose(sums, old, _ROUNDING, _ROUNDING) and np.any(sums != old)
            return Difference(episode["seed"], row, found, bool(is_close))
        if time.monotonic() > deadline:
            return None
    is_longer = episode["has_ended"] and not (terminated or truncated)
    return Difference(episode["seed"], row, 1, False) if is_longer else None


def _episode(
    seed: int, task: int | None, action: Array, rows: list[tuple[int, Array]], has_ended: bool
) -> RecordedEpisode:
    checksums = np.array([row[0] for row in rows], np.uint32)
    sums = np.array([row[1] for row in rows])
    return RecordedEpisode(
        seed=seed, task=task, action=action, has_ended=has_ended, checksums=checksums, sums=sums
    )


def _leaves(batch: Arrays, spaces: Spaces) -> list[Array]:
    return [batch[leaf.name][0] for leaf in spaces.leaves]


def _summary(leaves: list[Array], reward: float, terminated: bool) -> tuple[int, Array]:
    checksum, total = zlib.crc32(np.array([reward, terminated], np.float64).tobytes()), 0.0
    for leaf in leaves:
        checksum = zlib.crc32(leaf.tobytes(), checksum)
        total += float(np.abs(leaf.ravel(), dtype=np.float64) @ _weights(leaf.size))
    return checksum, np.array([reward, total])


@functools.cache
def _weights(size: int) -> Array:
    """Unequal, so that a one-hot entry which moves changes the sum."""
    return np.linspace(1, 2, size)
