"""Plays whole episodes in a `VecEnv` with a frozen policy."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from rollyard.core.errors import EnvError
from rollyard.core.protocols import Array, Arrays, BatchPolicy, Episode, MultiTaskPolicy, Outcome
from rollyard.core.seeds import Purpose, episode_seed, generator, purpose_of
from rollyard.envs.observations import concatenate
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import CrashError, VecEnv

logger = logging.getLogger(__name__)
ATTEMPTS = 3
"""How often an episode is begun before its simulator's crash is taken to belong to it."""
_OTHER_SEEDS = 8
OnCrash: TypeAlias = Literal["fail", "mark", "replace"]
"""For an episode that keeps crashing the simulator: raise EnvError, give an empty episode that is
marked `crashed`, or give one of another seed with that mark."""


class EpisodeSpec(NamedTuple):
    """An episode that is yet to be played."""

    seed: int
    task: int | None = None
    max_frames: int | None = None
    """A cap for this episode, if it is lower than the player's."""
    record: bool = False
    """Whether this episode's steps are kept, even if the player keeps no others."""
    series: int = 0
    """The seed from which this episode's and its neighbours' seeds derive."""
    number: int = 0
    """The episode's place in its series, which decides its block in a batched simulator."""


@dataclass(frozen=True)
class Player:
    """Plays episodes so that each one's result depends on its `EpisodeSpec` alone.

    Each has a new environment and its own random stream, and the policy sees it in a batch of
    one, because a matrix product rounds differently in batches of different sizes.
    """

    policy: BatchPolicy
    spaces: Spaces
    deterministic: bool
    max_frames: int
    """An episode that has not ended by then is capped."""
    record: bool = False
    on_step: Callable[[], None] = lambda: None
    on_crash: OnCrash = "fail"

    def play(self, envs: VecEnv, specs: Iterable[EpisodeSpec]) -> Iterator[Episode]:
        """The episodes in order, as many at a time as there are environments."""
        waiting = iter(specs)
        while batch := list(itertools.islice(waiting, envs.num_envs)):
            try:
                episodes: Iterable[Episode] = self._play_batch(envs, batch)
            except CrashError:
                episodes = (self._play_again(envs, spec) for spec in batch)
            yield from episodes

    def cap_of(self, spec: EpisodeSpec) -> int:
        return min(self.max_frames, spec.max_frames or self.max_frames)

    def after_crashes(self, envs: VecEnv, spec: EpisodeSpec, crash: str) -> Episode:
        """Does what `on_crash` says, for an episode that has crashed in every attempt."""
        problem = f"The episode with seed {spec.seed} keeps crashing the simulator"
        if self.on_crash == "mark":
            logger.warning("%s, and has no result.", problem)
            nothing = Outcome(seed=spec.seed, reward=0.0, frames=0, metrics={})
            return Episode(outcome=nothing, capped=False, crashed=spec.seed)
        for number in range(_OTHER_SEEDS if self.on_crash == "replace" else 0):
            seed = episode_seed(spec.seed, purpose_of(spec.seed), "crash", number)
            with contextlib.suppress(CrashError):
                [episode] = self._play_batch(envs, [spec._replace(seed=seed)])
                logger.warning("%s. The one with seed %d takes its place.", problem, seed)
                episode["crashed"] = spec.seed
                return episode
        raise EnvError(f"{problem}, and no result would be right without it. {crash}")

    def _play_again(self, envs: VecEnv, spec: EpisodeSpec) -> Episode:
        for _ in range(ATTEMPTS - 1):
            try:
                return self._play_batch(envs, [spec])[0]
            except CrashError as error:
                crash = str(error)
        return self.after_crashes(envs, spec, crash)

    def _play_batch(self, envs: VecEnv, specs: list[EpisodeSpec]) -> list[Episode]:
        indices = live = list(range(len(specs)))
        envs.renew(indices)
        if self.spaces.tasks:
            envs.set_tasks([spec.task for spec in specs], indices)
        first = envs.reset([spec.seed for spec in specs], indices)
        episodes = [_LiveEpisode(self, spec, _row(first, i)) for i, spec in enumerate(specs)]
        while len(live) > 1:
            steps = envs.step(np.concatenate([episodes[i].act() for i in live]), live)
            columns = steps.reward, steps.terminated, steps.truncated, steps.frames
            for row, i in enumerate(live):
                episodes[i].add(_row(steps.observation, row), *(x.item(row) for x in columns))
            live = [i for i in live if not episodes[i].is_over]
        for index in live:
            last = episodes[index]
            while not last.is_over:
                last.add(*envs.step_one(last.act(), index))
        return list(map(_LiveEpisode.finish, episodes, envs.outcomes(indices)))


def episode_specs(
    seed: int, purpose: Purpose, count: int | None, tasks: Sequence[int] = ()
) -> Iterator[EpisodeSpec]:
    """Every snapshot of a run gets the same episodes, so that luck does not rank them."""
    indices = itertools.count() if count is None else range(count)
    for index, task in zip(indices, itertools.cycle(tasks or [None]), strict=False):
        yield EpisodeSpec(episode_seed(seed, purpose, index), task, series=seed, number=index)


class _LiveEpisode:
    """The policy's side of one episode that is being played."""

    _action: Array

    def __init__(self, player: Player, spec: EpisodeSpec, observation: Arrays) -> None:
        policy, task = player.policy, spec.task
        if task is not None and isinstance(policy, MultiTaskPolicy):
            policy = policy.for_task(task)
        self._player, self._policy, self._task = player, policy, task
        self._rng, self._memory = generator(spec.seed, "act"), policy.initial_state(1)
        self._noted = getattr(policy, "noted", ())
        self._frames_left = player.cap_of(spec)
        self._is_recorded = player.record or spec.record
        self._observation, self._observations = observation, [observation]
        self._steps: list[tuple[Any, ...]] = []
        self.is_over = self._is_capped = False

    def act(self) -> Array:
        """The next action `[1, ...]`, in the environment's own space."""
        player = self._player
        player.on_step()
        chosen, self._memory = self._policy.act(
            self._observation, self._memory, self._rng, player.deterministic
        )
        self._action = player.spaces.actions.to_env(chosen)
        return self._action

    def add(
        self, observation: Arrays, reward: float, terminated: bool, truncated: bool, frames: int
    ) -> None:
        self._observation = observation
        self._frames_left -= frames
        if terminated or truncated or self._frames_left <= 0:
            self.is_over, self._is_capped = True, not (terminated or truncated)
        if self._is_recorded:
            notes = [self._memory[key][0] for key in self._noted] if self._noted else ()
            self._observations.append(observation)
            self._steps.append(
                (self._action[0], reward, terminated, truncated or self._is_capped, *notes)
            )

    def finish(self, outcome: Outcome) -> Episode:
        episode = Episode(outcome=outcome, capped=self._is_capped)
        if self._is_recorded:
            names = ("action", "reward", "terminated", "truncated", *self._noted)
            columns = map(np.array, zip(*self._steps, strict=True))
            steps = concatenate(self._observations) | dict(zip(names, columns, strict=True))
            task = {} if self._task is None else {"task": np.array(self._task)}
            episode["steps"] = steps | task
        return episode


def _row(batch: Arrays, row: int) -> Arrays:
    """Returns one row as a batch of one."""
    return {name: rows[row : row + 1].copy() for name, rows in batch.items()}
