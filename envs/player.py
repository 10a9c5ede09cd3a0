"""Playing whole episodes with a frozen policy."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollyard.core.protocols import BatchPolicy, Episode, MultiTaskPolicy
from rollyard.core.seeds import Purpose, episode_seed, generator
from rollyard.envs.observations import concatenate
from rollyard.envs.requests import Routine, call, observe, side_by_side
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import Lane


class EpisodeSpec(NamedTuple):
    """An episode that is yet to be played."""

    seed: int
    task: int | None = None
    max_frames: int | None = None
    """If it is to be capped sooner than the player's others."""
    record: bool = False
    """Whether its steps are kept, also by a player that keeps no others."""


@dataclass(frozen=True)
class Player:
    """An episode's result depends on its game alone.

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

    def play(self, lanes: Sequence[Lane], games: Iterable[EpisodeSpec]) -> Iterator[Episode]:
        """The episodes in order, as many at a time as there are lanes."""
        waiting = iter(games)
        while wave := list(itertools.islice(waiting, len(lanes))):
            yield from side_by_side(map(self._episode, lanes, wave))

    def _episode(self, lane: Lane, game: EpisodeSpec) -> Routine[Episode]:
        seed, task, policy = game.seed, game.task, self.policy
        most = min(self.max_frames, game.max_frames or self.max_frames)
        record = self.record or game.record
        yield from call(lane, "renew")
        if self.spaces.tasks:
            yield from call(lane, "set_task", task)
        if task is not None and isinstance(policy, MultiTaskPolicy):
            policy = policy.for_task(task)
        rng, memory = generator(seed, "act"), policy.initial_state(1)
        noted = getattr(policy, "noted", ())
        observation = observe([lane], self.spaces, [(yield from call(lane, "reset", seed))])
        observations, steps = [observation], []
        frames, ended, capped = 0, False, False
        while not (ended or capped):
            self.on_step()
            chosen, memory = policy.act(observation, memory, rng, self.deterministic)
            action = self.spaces.actions.to_env(chosen)[0]
            seen, reward, terminated, truncated, taken = yield from call(lane, "step", action)
            frames += taken
            ended = terminated or truncated
            capped = not ended and frames >= most
            observation = observe([lane], self.spaces, [seen], [0] if ended else [])
            if record:
                observations.append(observation)
                notes = (memory[key][0] for key in noted)
                steps.append((action, reward, terminated, truncated or capped, *notes))

        episode = Episode(outcome=(yield from call(lane, "outcome")), capped=capped)
        if record:
            names = ("action", "reward", "terminated", "truncated", *noted)
            columns = map(np.array, zip(*steps, strict=True))
            episode["steps"] = concatenate(observations) | dict(zip(names, columns, strict=True))
            episode["steps"] |= {} if task is None else {"task": np.array(task)}
        return episode


def episode_specs(
    seed: int, purpose: Purpose, count: int | None, tasks: Sequence[int] = ()
) -> Iterator[EpisodeSpec]:
    """Every snapshot of a run gets the same episodes, so that luck does not rank them."""
    indices = itertools.count() if count is None else range(count)
    for index, task in zip(indices, itertools.cycle(tasks or [None]), strict=False):
        yield EpisodeSpec(episode_seed(seed, purpose, index), task)
