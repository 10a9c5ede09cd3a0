"""Behaviour cloning for SAC and DQN, and the way from the clone to a learned policy."""

from collections.abc import Callable

import keras
import numpy as np

from rollyard.agents.nn import backend
from rollyard.agents.nn.sampling import action_batch
from rollyard.agents.nn.sgd import Batch
from rollyard.agents.off_policy.config import OffPolicyConfig
from rollyard.agents.off_policy.learner import OffPolicyLearner, OffPolicyState
from rollyard.agents.off_policy.scaling import Inputs
from rollyard.agents.replay.demonstrations import Demonstrations
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.spaces import Spaces

_LONGEST_WARM_UP = 2000  # updates
_WARM_UPS_TO_FADE = 10
_FIRST_WEIGHT, _LAST_WEIGHT = 100, 1e-4


class Clone:
    """The policy that cloning gave, kept while untrained values would mislead the learned one.

    The clone itself acts during a warm-up, in which the critic learns and the statistics move from
    the demonstrations to the agent's own steps. From the first update on, a fading term of the
    loss holds the learned policy to the clone's actions, as in Schmitt et al. (2018).
    """

    def __init__(self, config: OffPolicyConfig, spaces: Spaces, weights: Arrays) -> None:
        self.weights, self._spaces = weights, spaces
        self._policy = config.policy(spaces, weights)
        self.warm_up = min(config.imitate, _LONGEST_WARM_UP)
        """The updates during which the clone acts."""
        self.end = _WARM_UPS_TO_FADE * self.warm_up
        """The updates after which it is no longer needed."""

    def batch(self, observation: Arrays, rng: np.random.Generator, updates: int) -> Batch:
        """Return the `action_batch` of the clone's actions, and their `weight` in the loss."""
        action, _ = self._policy.act(observation, {}, rng, True)
        weight = _FIRST_WEIGHT * (_LAST_WEIGHT / _FIRST_WEIGHT) ** (updates / self.end)
        weights = np.full(len(action), weight, np.float32)
        return action_batch(self._spaces, observation, action) | {"weight": weights}


def cloned(
    learner: OffPolicyLearner,
    state: OffPolicyState,
    inputs: Inputs,
    demonstrations: Demonstrations,
    updates: int,
    seed: int,
    on_update: Callable[[], None],
) -> OffPolicyState:
    """Return a state that acts as the demonstrations do, with optimisers that start anew."""
    update = backend.jit(learner.cloning_update, xla=backend.suits_xla(learner.convolutional))

    def learn(observation: Arrays, action: Array, rate: float, steps: int) -> float:
        nonlocal state
        rows = {
            "inputs": inputs.of(observation),
            **action_batch(inputs.spaces, observation, action),
        }
        columns, losses = [np.split(x, steps) for x in keras.tree.flatten(rows)], []
        for parts in zip(*columns, strict=True):
            batch = keras.tree.pack_sequence_as(rows, parts)
            state, loss = update(state, batch | {"learning_rate": np.array(rate, np.float32)})
            losses.append(float(loss))
        return float(np.mean(losses))

    demonstrations.clone(learn, updates, learner.convolutional, seed, on_update)
    fresh: OffPolicyState = backend.to_device(
        learner.initial_state(learner.weights(state, learner.layouts))
    )
    return fresh
