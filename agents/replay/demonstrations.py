"""A trainer's demonstrations, and behaviour cloning on them."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from rollyard.agents.replay.buffer import Replay, episode_rows, row_layout
from rollyard.agents.replay.transitions import sample_transitions
from rollyard.core.errors import NonFiniteError
from rollyard.core.protocols import Array, Arrays
from rollyard.core.seeds import generator
from rollyard.envs.spaces import Spaces

if TYPE_CHECKING:
    from rollyard.agents.nn.sgd import SGD, Batch

logger = logging.getLogger(__name__)
CLONING_LOSS = "cloning_loss"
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
            self._replay = Replay(row_layout(self._spaces), rows)
            self._episodes.reverse()
            while self._episodes:
                self._replay.add_episode(self._episodes.pop())
        return self._replay

    def clone(
        self,
        optimizer: "SGD",
        batch_of: Callable[[Arrays, Array], "Batch"],
        updates: int,
        seed: int,
        on_update: Callable[[], None],
    ) -> None:
        """Minimise the optimiser's loss, whose term is `CLONING_LOSS`, on random steps.

        `batch_of` turns observations and their actions into the loss's batch.
        """
        size = _BATCH_SIZE_FOR_IMAGES if optimizer.convolutional else _BATCH_SIZE
        rng, losses = generator(seed, "imitate"), []
        for done in range(0, updates, _MOST_UPDATES_IN_A_CALL):
            steps = min(_MOST_UPDATES_IN_A_CALL, updates - done)
            drawn = sample_transitions(self.replay, rng, steps * size, 1, 1)
            try:
                terms = optimizer.update(
                    batch_of(drawn.observation, drawn.action), _LEARNING_RATE, steps
                )
            except NonFiniteError as error:
                raise NonFiniteError(f"agent.imitate: {error}. Normalise observations.") from None
            losses.append(terms[CLONING_LOSS])
            on_update()
        logger.info("Cloning took its loss from %.3g to %.3g.", losses[0], losses[-1])
