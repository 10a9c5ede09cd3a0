"""Self-play: in each episode, one side is played by the present policy or by an earlier one."""

from collections.abc import Callable, Sequence

import numpy as np

from rollyard.agents.ppo.config import SelfPlay
from rollyard.core.protocols import Array, Arrays, BatchPolicy, State
from rollyard.core.seeds import generator
from rollyard.envs.portable.joint_env import ACTING
from rollyard.envs.spaces import Spaces

LEARNS = "learns"
"""The note `[agent]` that marks the agents which the present policy plays."""
_OPPONENT = "opponent"
_UNDRAWN, _LATEST = -2, -1


class OpponentPool:
    """Copies of the policy from all through a run.

    The untrained first one stays, since only it leads into positions that good play avoids.
    """

    def __init__(
        self,
        config: SelfPlay,
        spaces: Spaces,
        seed: int,
        policy_with: Callable[[Arrays], BatchPolicy],
    ) -> None:
        assert spaces.agents
        self._config, self._seed, self._policy_with = config, seed, policy_with
        self._sides = np.array(list(map(spaces.agents.flags, spaces.agents.sides)))
        self._copies: list[tuple[Arrays, BatchPolicy]] = []
        self._updates = 0

    def playing_against(self, learner: BatchPolicy, weights: Callable[[], Arrays]) -> BatchPolicy:
        """The policy to collect with. `weights` gives the learner's."""
        if not self._copies:
            self._copies.append(self._copy(weights()))
        opponents = [policy for _, policy in self._copies]
        return _SelfPlayPolicy(learner, opponents, self._sides, self._config.latest)

    def after_update(self, weights: Callable[[], Arrays]) -> None:
        self._updates += 1
        if self._updates % self._config.every:
            return
        if len(self._copies) < self._config.pool:
            self._copies.append(self._copy(weights()))
        else:
            place = generator(self._seed, "pool", self._updates).integers(1, len(self._copies))
            self._copies[place] = self._copy(weights())

    def state(self) -> State:
        return {"copies": [weights for weights, _ in self._copies], "updates": self._updates}

    def load(self, state: State) -> None:
        self._copies, self._updates = list(map(self._copy, state["copies"])), state["updates"]

    def _copy(self, weights: Arrays) -> tuple[Arrays, BatchPolicy]:
        return weights, self._policy_with(weights)


class _SelfPlayPolicy:
    """Draws an opponent and its side at an episode's first step, and keeps them in its state."""

    def __init__(
        self, learner: BatchPolicy, opponents: Sequence[BatchPolicy], sides: Array, latest: float
    ) -> None:
        """`sides` is `[2, agent]`."""
        self._learner, self._opponents, self._sides, self._latest = (
            learner,
            opponents,
            sides,
            latest,
        )
        self.noted = (*getattr(learner, "noted", ()), LEARNS)

    def initial_state(self, batch: int) -> Arrays:
        learns = np.ones((batch, self._sides.shape[1]), bool)
        own = {_OPPONENT: np.full(batch, _UNDRAWN), LEARNS: learns}
        return self._learner.initial_state(batch) | own

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        state = self._drawn(state, rng)
        acting, opponent, learns = observation[ACTING], state[_OPPONENT], state[LEARNS]
        own = observation | {ACTING: acting & learns}
        action, state = self._learner.act(own, state, rng, deterministic)
        opposing = acting & ~learns
        for index in np.unique(opponent[opposing.any(axis=1)]):
            theirs = observation | {ACTING: opposing & (opponent == index)[:, None]}
            chosen, state = self._opponents[index].act(theirs, state, rng, deterministic)
            action += chosen
        return action, state

    def _drawn(self, state: Arrays, rng: np.random.Generator) -> Arrays:
        if not (count := np.count_nonzero(is_new := state[_OPPONENT] == _UNDRAWN)):
            return state
        opponent, learns = state[_OPPONENT].copy(), state[LEARNS].copy()
        is_latest = rng.random(count) < self._latest
        earlier = rng.integers(len(self._opponents), size=count)
        opponent[is_new] = np.where(is_latest, _LATEST, earlier)
        learns[is_new] = self._sides[rng.integers(2, size=count)] | is_latest[:, None]
        return state | {_OPPONENT: opponent, LEARNS: learns}
