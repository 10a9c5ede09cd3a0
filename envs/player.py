"""Playing whole episodes with a frozen policy."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rollyard.core.protocols import Array, Arrays, Episode, Outcome, Policy
from rollyard.core.seeds import generator
from rollyard.envs.lanes import Lane, ask, ask_each
from rollyard.envs.observations import stack
from rollyard.envs.simulator import Step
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
            used = lanes[: len(wave)]
            starts = ask_each(used, "reset", wave)
            games = [_Game(self, *game) for game in zip(used, wave, starts, strict=True)]
            while running := [game for game in games if not game.over]:
                self.on_step()
                for game in running:
                    game.act()
                for game in running:
                    game.observe()
            yield from (game.episode() for game in games)

    def play_for(self, lane: Lane, seeds: Iterable[int], frames: int) -> Iterator[Episode]:
        """Episodes one after another, until they add up to `frames`; the last may be capped."""
        for seed in seeds:
            if frames <= 0:
                return
            [episode] = replace(self, max_frames=min(self.max_frames, frames)).play([lane], [seed])
            frames -= episode["outcome"]["frames"]
            yield episode


class _Game:
    """An episode while it is being played."""

    def __init__(self, player: Player, lane: Lane, seed: int, observation: Arrays) -> None:
        self.over = False
        self._player = player
        self._lane = lane
        self._rng = generator(seed, "act")
        self._memory = player.policy.initial_state(1)
        self._observation = self._start = observation
        self._ended = False
        self._frames = 0
        self._actions: list[Array] = []
        self._steps: list[Step] = []

    def act(self) -> None:
        player = self._player
        batch = {name: value[None] for name, value in self._observation.items()}
        chosen, self._memory = player.policy.act(
            batch, self._memory, self._rng, player.deterministic
        )
        action = player.spaces.actions.to_env(chosen)[0]
        if player.record:
            self._actions.append(action)
        self._lane.send("step", action)

    def observe(self) -> None:
        step: Step = self._lane.receive()
        self._observation = step.observation
        self._frames += step.frames
        self._ended = step.terminated or step.truncated
        self.over = self._ended or self._frames >= self._player.max_frames
        if self._player.record:
            self._steps.append(step._replace(truncated=True) if self._capped() else step)

    def episode(self) -> Episode:
        outcome: Outcome = ask(self._lane, "outcome")
        episode = Episode(outcome=outcome, capped=self._capped())
        if self._player.record:
            observations, reward, terminated, truncated, _ = zip(*self._steps, strict=True)
            episode["steps"] = {
                **stack([self._start, *observations]),
                "action": np.array(self._actions),
                "reward": np.array(reward),
                "terminated": np.array(terminated),
                "truncated": np.array(truncated),
            }
        return episode

    def _capped(self) -> bool:
        return self.over and not self._ended
