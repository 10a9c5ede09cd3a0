"""Behaviour cloning for PPO's actor."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from keras import ops

from rollyard.agents.nn.layers import Layers, Tensor
from rollyard.agents.nn.normalization import ObservationStatistics
from rollyard.agents.nn.sampling import action_batch
from rollyard.agents.nn.sgd import Batch
from rollyard.agents.ppo.losses import log_prob_and_entropy
from rollyard.agents.ppo.networks import LOG_STD, ActorCritic, PPONetworks
from rollyard.agents.replay.demonstrations import Demonstrations
from rollyard.core.protocols import Array, Arrays

_LEAST_LOG_STD = math.log(0.2)  # a controller has no noise, and PPO could not explore without any
# PPO's own steps differ from the demonstrations. Statistics that followed them at once would change
# the clone's inputs faster than it can learn, so they count as if they covered this many rows.
_LEAST_ROWS = 1e6


def cloned(
    networks: PPONetworks,
    weights: Arrays,
    demonstrations: Demonstrations,
    updates: int,
    seed: int,
    on_update: Callable[[], None],
) -> Arrays:
    """Return the weights with an actor that makes the demonstrated actions likely."""
    statistics = ObservationStatistics.from_weights(networks.features, weights)
    loss = functools.partial(_cloning_loss, networks.model)
    optimizer = networks.actor.optimizer("actor", weights, loss, ["cloning_loss"], max_norm=10)

    def learn(observation: Arrays, action: Array, rate: float, steps: int) -> float:
        inputs = networks.inputs(observation, statistics)
        batch = {"inputs": inputs, **action_batch(networks.spaces, observation, action)}
        return optimizer.update(batch, rate, steps)["cloning_loss"]

    demonstrations.clone(learn, updates, optimizer.convolutional, seed, on_update)
    steady = {
        key: replace(normalizer, count=max(normalizer.count, _LEAST_ROWS))
        for key, normalizer in statistics.normalizers.items()
    }
    return weights | optimizer.weights() | replace(statistics, normalizers=steady).weights()


def _cloning_loss(model: ActorCritic, layers: Layers, batch: Batch) -> tuple[Tensor, list[Tensor]]:
    if model.means:
        log_std = ops.maximum(layers.weights[LOG_STD], _LEAST_LOG_STD)
        layers.weights = {**layers.weights, LOG_STD: log_std}
    loss = -ops.mean(log_prob_and_entropy(model, layers, batch)[0])
    return loss, [loss]
