"""The forward passes over a segment that precede PPO's update."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from rollyard.agents.nn import backend
from rollyard.agents.nn.layers import Tensor, Tensors
from rollyard.agents.nn.normalization import ObservationStatistics
from rollyard.agents.nn.sgd import SGD, Batch
from rollyard.agents.ppo.losses import log_prob_and_entropy
from rollyard.agents.ppo.networks import PPONetworks
from rollyard.core.protocols import Array, Segment
from rollyard.envs.observations import as_rows

_IMAGES_AT_ONCE = 256  # bounds the memory that a forward pass takes
_USUAL_EPISODE = 16  # calls have a fixed size, and take one last observation for so many steps


class Estimates:
    """Computes each action's log-probability, and the values before and after the action."""

    def __init__(self, networks: PPONetworks, optimizers: Sequence[SGD]) -> None:
        """The first optimiser holds the actor's weights, and the last the critic's."""
        self._networks, self._optimizers = networks, optimizers
        has_images = bool(networks.features.images)
        self._of_actions = backend.compiled(self._before, convolutional=has_images)
        self._of_observations = backend.compiled(self._after, convolutional=has_images)

    def of(self, batch: Batch, segment: Segment, statistics: ObservationStatistics) -> list[Array]:
        """Return the three as `[row]`. `batch` holds the segment's inputs and actions."""
        networks, following = self._networks, as_rows(segment["next_observation"])
        parameters = backend.to_device([optimizer.parameters for optimizer in self._optimizers])
        first = segment["first"]
        size = _IMAGES_AT_ONCE if networks.features.images else first.size
        log_p, value = _in_parts(self._of_actions, parameters, batch, size)
        # A next observation is the next step's own, except at an episode's or the segment's end.
        last = np.flatnonzero(np.concatenate([first[1:], np.ones_like(first[:1])]))
        size = max(_USUAL_EPISODE, size // _USUAL_EPISODE)
        padded = np.resize(last, len(last) + -len(last) % size)
        inputs = networks.inputs({name: x[padded] for name, x in following.items()}, statistics)
        [of_last] = _in_parts(self._of_observations, parameters, inputs, size)
        next_value = np.roll(value, -first.shape[1])
        next_value[last] = of_last[: len(last)]
        return [log_p, value, next_value]

    def _before(self, parameters: list[Tensor], batch: Batch) -> list[Tensor]:
        actor = self._optimizers[0].layers(parameters[0])
        critic = self._optimizers[-1].layers(parameters[-1])
        model, inputs = self._networks.model.after_shared_cnn(actor, batch["inputs"])
        log_p, _ = log_prob_and_entropy(model, actor, batch | {"inputs": inputs})
        return [log_p, model.critic(critic, inputs)]

    def _after(self, parameters: list[Tensor], inputs: Tensors) -> list[Tensor]:
        return [self._networks.model.critic(self._optimizers[-1].layers(parameters[-1]), inputs)]


def _in_parts(
    function: Callable[..., Any], parameters: list[Tensor], batch: Batch, size: int
) -> list[Array]:
    starts = range(0, len(keras.tree.flatten(batch)[0]), size)
    results = [function(parameters, _part(batch, slice(at, at + size))) for at in starts]
    return [np.concatenate(column) for column in zip(*results, strict=True)]


def _part(batch: Batch, rows: slice) -> Batch:
    return dict(keras.tree.map_structure(lambda array: array[rows], batch))
