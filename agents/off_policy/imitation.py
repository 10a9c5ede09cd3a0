"""Behaviour cloning for SAC and DQN."""

from collections.abc import Callable

import keras
import numpy as np

from rollyard.agents.nn import backend
from rollyard.agents.nn.sampling import action_batch
from rollyard.agents.off_policy.learner import Learner, LearnerState
from rollyard.agents.off_policy.scaling import Inputs
from rollyard.agents.replay.demonstrations import Demonstrations
from rollyard.core.protocols import Array, Arrays


def cloned(
    learner: Learner,
    state: LearnerState,
    inputs: Inputs,
    demonstrations: Demonstrations,
    updates: int,
    seed: int,
    on_update: Callable[[], None],
) -> LearnerState:
    """Return a state that acts as the demonstrations do, with optimisers that start anew."""
    has_images = bool(inputs.features.images)
    update = backend.jit(learner.cloning_update, xla=backend.suits_xla(has_images))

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

    demonstrations.clone(learn, updates, has_images, seed, on_update)
    fresh: LearnerState = backend.to_device(
        learner.initial_state(learner.weights(state, learner.layouts))
    )
    return fresh
