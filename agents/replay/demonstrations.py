"""A trainer's demonstrations, and behaviour cloning on them."""

import logging
import math
from collections.abc import Callable
from typing import TypeAlias

from rollyard.agents.replay.buffer import Replay, episode_rows
from rollyard.agents.replay.stacked import StackedReplay
from rollyard.agents.replay.transitions import sample_transitions
from rollyard.core.errors import NonFiniteError
from rollyard.core.protocols import Array, Arrays
from rollyard.core.seeds import generator
from rollyard.envs.spaces import Spaces

logger = logging.getLogger(__name__)
Cloning: TypeAlias = Callable[[Arrays, Array, float, int], float]
"""Takes observations, their actions, a learning rate and a number of updates. It makes each update
on an equal part of the rows, and returns the mean loss."""
_LEARNING_RATE = 1e-3
_BATCH_SIZE, _BATCH_SIZE_FOR_IMAGES = 256, 32
_MOST_UPDATES_IN_A_CALL = 20


class Demonstrations:
    """Whole episodes, in a replay of their own in which nothing is overwritten."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces
        self._episodes: list[Arrays] = []
        self._replay: Replay | None = None

    def __bool__(self) -> bool:
        return bool(self._episodes or self._replay)

    def add(self, episode: Arrays) -> None:
        """Add an episode of the prefill. All must be added before `replay` is read."""
        assert self._replay is None
        self._episodes.append(episode_rows(self._spaces, episode))

    @property
    def replay(self) -> Replay:
        if self._replay is None:
            rows = sum(len(episode["reward"]) for episode in self._episodes)
            self._replay = StackedReplay(self._spaces, rows)
            self._episodes.reverse()
            while self._episodes:
                self._replay.add_episode(self._episodes.pop())
        return self._replay

    def clone(
        self,
        learn: Cloning,
        updates: int,
        has_images: bool,
        seed: int,
        on_update: Callable[[], None],
    ) -> None:
        """Have `learn` make so many updates on random steps."""
        size = _BATCH_SIZE_FOR_IMAGES if has_images else _BATCH_SIZE
        rng, losses = generator(seed, "imitate"), []
        for done in range(0, updates, _MOST_UPDATES_IN_A_CALL):
            steps = min(_MOST_UPDATES_IN_A_CALL, updates - done)
            drawn = sample_transitions(self.replay, rng, steps * size, 1, 1)
            losses.append(learn(drawn.observation, drawn.action, _LEARNING_RATE, steps))
            if not math.isfinite(losses[-1]):
                raise NonFiniteError("The loss of agent.imitate became non-finite.")
            on_update()
        logger.info("Cloning took its loss from %.3g to %.3g.", losses[0], losses[-1])
