"""Recording episodes, and playing their actions again to see whether anything has changed.

This notices a change of any origin, such as in a variable, a server, or a file that native code
reads, provided that it alters one of the recorded steps.
"""

import functools
import time
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypedDict

import numpy as np

from rollyard.core.protocols import Array, Arrays
from rollyard.envs.lanes import Lane
from rollyard.envs.requests import ask, observe
from rollyard.envs.spaces import Spaces

_ROUNDING = 1e-5


class RecordedEpisode(TypedDict):
    """It holds no observation, so it stays small. Row 0 of the last two arrays is the reset's."""

    seed: int
    task: int | None
    action: Array
    """`[time, ...]`, in the environment's own space."""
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
    return RecordedEpisode(
        seed=seed,
        task=int(steps["task"]) if "task" in steps else None,
        action=steps["action"],
        checksums=np.array([row[0] for row in rows], np.uint32),
        sums=np.array([row[1] for row in rows]),
    )


def first_difference(
    lane: Lane,
    spaces: Spaces,
    episodes: Iterable[RecordedEpisode],
    on_step: Callable[[], None],
    seconds: float = float("inf"),
) -> Difference | None:
    """Each episode is played in a new environment. What `seconds` do not reach is not compared."""
    deadline = time.monotonic() + seconds
    for episode in episodes:
        ask(lane, "renew")
        ask(lane, "set_task", episode["task"])
        seen, reward, terminated = ask(lane, "reset", episode["seed"]), 0.0, False
        for row, expected in enumerate(episode["checksums"].tolist()):
            if row:
                seen, reward, terminated, *_ = ask(lane, "step", episode["action"][row - 1])
            on_step()
            leaves = observe([lane], spaces, [seen], over=[0])
            found, sums = _summary([leaf[0] for leaf in leaves.values()], reward, terminated)
            if found != expected:
                old = episode["sums"][row]
                is_close = np.allclose(sums, old, _ROUNDING, _ROUNDING) and np.any(sums != old)
                return Difference(episode["seed"], row, found, bool(is_close))
            if time.monotonic() > deadline:
                return None
    return None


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
