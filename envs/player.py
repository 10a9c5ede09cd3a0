"""Playing whole episodes with a frozen policy."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rollyard.core.protocols import Episode, Policy
from rollyard.core.seeds import generator
from rollyard.envs.lanes import Lane
from rollyard.envs.observations import concatenate
from rollyard.envs.requests import Routine, call, observe, side_by_side
from rollyard.envs.spaces import Spaces


@dataclass(frozen=True)
class Player:
    """An episode's result depends on its seed alone.

    Each has its own random stream, and the policy sees it in a batch of one, because a matrix
    product rounds differently in batches of different sizes.
    """

    policy: Policy
    spaces: Spaces
    deterministic: bool
    max_frames: int
    """An episode that has not ended by then is capped."""
    record: bool = False
    on_step: Callable[[], None] = lambda: None

    def play(self, lanes: Sequence[Lane], seeds: Iterable[int]) -> Iterator[Episode]:
        """The episodes in the order of their seeds, as many at a time as there are lanes."""
        waiting = iter(seeds)
        while wave := list(itertools.islice(waiting, len(lanes))):
            yield from side_by_side(map(self._episode, lanes, wave))

    def play_for(self, lane: Lane, seeds: Iterable[int], frames: int) -> Iterator[Episode]:
        """Episodes one after another, until they add up to `frames`; the last may be capped."""
        for seed in seeds:
            if frames <= 0:
                return
            [episode] = replace(self, max_frames=min(self.max_frames, frames)).play([lane], [seed])
            frames -= episode["outcome"]["frames"]
            yield episode

    def _episode(self, lane: Lane, seed: int) -> Routine[Episode]:
        rng, memory = generator(seed, "act"), self.policy.initial_state(1)
        observation = observe([lane], self.spaces, [(yield from call(lane, "reset", seed))])
        observations, steps = [observation], []
        frames, ended, capped = 0, False, False
        while not (ended or capped):
            self.on_step()
            chosen, memory = self.policy.act(observation, memory, rng, self.deterministic)
            action = self.spaces.actions.to_env(chosen)[0]
            seen, reward, terminated, truncated, taken = yield from call(lane, "step", action)
            frames += taken
            ended = terminated or truncated
            capped = not ended and frames >= self.max_frames
            observation = observe([lane], self.spaces, [seen], [0] if ended else [])
            if self.record:
                observations.append(observation)
                steps.append((action, reward, terminated, truncated or capped))

        episode = Episode(outcome=(yield from call(lane, "outcome")), capped=capped)
        if self.record:
            names = ("action", "reward", "terminated", "truncated")
            columns = map(np.array, zip(*steps, strict=True))
            episode["steps"] = concatenate(observations) | dict(zip(names, columns, strict=True))
        return episode
