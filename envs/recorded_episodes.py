"""Records episodes, and replays their actions to see whether the environment has changed.

This notices a change of any origin, such as in a variable, a server, or a file that native code
reads, provided that it alters one of the recorded steps.
"""

import contextlib
import functools
import math
import time
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypedDict

import numpy as np

from rollyard.core.protocols import Array, Arrays, BatchPolicy
from rollyard.core.seeds import generator
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import CrashError, Steps, VecEnv

_ROUNDING = 1e-5
_FIRST = (0,)  # the environment that plays


class RecordedEpisode(TypedDict):
    """An episode without its observations. Row 0 of the last two arrays is the reset's."""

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
    """The first step at which a replay differed from its recording."""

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
    """The recording of an `Episode`'s `steps`."""
    rewards, ends = [0.0, *steps["reward"].tolist()], [False, *steps["terminated"].tolist()]
    observation = {leaf.name: steps[leaf.name] for leaf in spaces.leaves}
    rows = [_summary(observation, row, reward, ends[row]) for row, reward in enumerate(rewards)]
    task = int(steps["task"]) if "task" in steps else None
    return _episode(seed, task, steps["action"], rows, False)


class StepBudget:
    """Counts the steps of `record`, and ends it at a number of steps or of seconds."""

    def __init__(self, steps: int, seconds: float, on_step: Callable[[], None]) -> None:
        self.steps = 0
        self._most, self._deadline, self._on_step = steps, time.monotonic() + seconds, on_step

    def goes_on(self) -> bool:
        self._on_step()
        self.steps += 1
        return self.steps < self._most and time.monotonic() < self._deadline


def record(
    envs: VecEnv, policy: BatchPolicy, seed: int, task: int | None, goes_on: Callable[[], bool]
) -> RecordedEpisode:
    """Plays an episode in a renewed environment, for as long as `goes_on` says after each step.

    If the simulator crashes, the recording ends before that step.
    """
    rng, memory = generator(seed, "act"), policy.initial_state(1)
    try:
        observation = _start(envs, seed, task)
    except CrashError:
        observation = _start(envs, seed, task)
    actions, rows = [], [_summary(observation, 0, 0.0, False)]
    while True:
        chosen, memory = policy.act(observation, memory, rng, False)
        actions.append(envs.spaces.actions.to_env(chosen))
        try:
            steps = envs.step(actions[-1], _FIRST)
        except CrashError:
            return _episode(seed, task, np.concatenate(actions)[:-1], rows, False)
        observation = steps.observation
        rows.append(_step_summary(steps))
        if not goes_on() or steps.ended:
            return _episode(seed, task, np.concatenate(actions), rows, bool(steps.ended))


def first_difference(
    envs: VecEnv,
    episodes: Iterable[RecordedEpisode],
    on_step: Callable[[], None],
    seconds: float = math.inf,
) -> Difference | None:
    """Replays each episode in a renewed environment, for at most `seconds` in all."""
    deadline = time.monotonic() + seconds
    for episode in episodes:
        _renew(envs)
        if first := _replay(envs, episode, on_step, deadline):
            _renew(envs)
            second = _replay(envs, episode, on_step, time.monotonic() + 2 * seconds)
            return first._replace(is_random=second != first)
        if time.monotonic() > deadline:
            break
    return None


def depends_on_earlier_episodes(
    envs: VecEnv, episodes: Iterable[RecordedEpisode], on_step: Callable[[], None]
) -> bool:
    """Whether episodes that repeat in renewed environments differ when one plays them all."""
    return any(_replay(envs, episode, on_step, math.inf) for episode in episodes)


def _replay(
    envs: VecEnv, episode: RecordedEpisode, on_step: Callable[[], None], deadline: float
) -> Difference | None:
    """A replay that crashes the simulator twice has matched as far as it could be compared."""
    for _ in range(2):
        with contextlib.suppress(CrashError):
            return _replay_once(envs, episode, on_step, deadline)
    return None


def _replay_once(
    envs: VecEnv, episode: RecordedEpisode, on_step: Callable[[], None], deadline: float
) -> Difference | None:
    envs.set_tasks([episode["task"]], _FIRST)
    found, sums = _summary(envs.reset([episode["seed"]], _FIRST), 0, 0.0, False)
    has_ended = is_truncated = False
    for row, expected in enumerate(episode["checksums"].tolist()):
        if is_truncated:  # sooner than it was
            return Difference(episode["seed"], row - 1, 0, False)
        if row:
            steps = envs.step(episode["action"][row - 1 : row], _FIRST)
            found, sums = _step_summary(steps)
            has_ended, is_truncated = bool(steps.ended), steps.truncated[0]
        on_step()
        if found != expected:
            old = episode["sums"][row]
            is_close = np.allclose(sums, old, _ROUNDING, _ROUNDING) and np.any(sums != old)
            return Difference(episode["seed"], row, found, bool(is_close))
        if time.monotonic() > deadline:
            return None
    is_longer = episode["has_ended"] and not has_ended
    return Difference(episode["seed"], row, 1, False) if is_longer else None


def _start(envs: VecEnv, seed: int, task: int | None) -> Arrays:
    _renew(envs)
    envs.set_tasks([task], _FIRST)
    return envs.reset([seed], _FIRST)


def _renew(envs: VecEnv) -> None:
    with contextlib.suppress(CrashError):  # a restarted environment is a new one too
        envs.renew(_FIRST)


def _episode(
    seed: int, task: int | None, action: Array, rows: list[tuple[int, Array]], has_ended: bool
) -> RecordedEpisode:
    checksums = np.array([row[0] for row in rows], np.uint32)
    sums = np.array([row[1] for row in rows])
    return RecordedEpisode(
        seed=seed, task=task, action=action, has_ended=has_ended, checksums=checksums, sums=sums
    )


def _step_summary(steps: Steps) -> tuple[int, Array]:
    return _summary(steps.observation, 0, steps.reward[0], steps.terminated[0])


def _summary(observation: Arrays, row: int, reward: float, terminated: bool) -> tuple[int, Array]:
    """The checksum and the sums of one row. The leaves must be in the order of the spaces."""
    checksum, total = zlib.crc32(np.array([reward, terminated], np.float64).tobytes()), 0.0
    for leaf in (rows[row] for rows in observation.values()):
        checksum = zlib.crc32(leaf.tobytes(), checksum)
        total += float(np.abs(leaf.ravel(), dtype=np.float64) @ _weights(leaf.size))
    return checksum, np.array([reward, total])


@functools.cache
def _weights(size: int) -> Array:
    """The weights are unequal, so that a one-hot entry which moves changes the sum."""
    return np.linspace(1, 2, size)
