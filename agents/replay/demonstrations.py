"""A trainer's demonstrations, and behaviour cloning on them."""

import logging
import math
from collections.abc import Callable
from typing import TypeAlias

from rollyard.agents.replay.buffer import USABLE_SHARE, episode_rows, row_bytes
from rollyard.agents.replay.stacked import StackedReplay, stacked_layout
from rollyard.agents.replay.transitions import sample_transitions
from rollyard.core.errors import InputError, NonFiniteError
from rollyard.core.libraries import usable_memory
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


def require_room(spaces: Spaces, steps: int, buffer_size: int = 0) -> None:
    """Raise InputError if so many steps of demonstrations do not fit beside a full replay."""
    size, memory = row_bytes(stacked_layout(spaces)), usable_memory()
    if (steps + buffer_size) * size > USABLE_SHARE * memory:
        beside = f", beside {buffer_size * size / 1e9:,.1f} GB for agent.buffer_size"
        raise InputError(
            f"prefill: {steps:,} steps of demonstrations need {steps * size / 1e9:,.1f} GB"
            f"{beside * bool(buffer_size)}, and there are {memory / 1e9:,.1f} GB here. Use fewer "
            "of them, or smaller images."
        )


class Demonstrations:
    """Whole episodes, in a replay of their own in which nothing is overwritten."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces
        self.replay = StackedReplay(spaces, 1)

    def __bool__(self) -> bool:
        return bool(self.replay.span)

    def add(self, episode: Arrays) -> None:
        rows = episode_rows(self._spaces, episode)
        self.replay.grow(len(rows["reward"]))
        self.replay.add_episode(rows)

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
