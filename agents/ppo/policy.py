"""PPO's policy, which samples from the actor's output."""

from typing import TYPE_CHECKING

import numpy as np

from rollyard.agents.nn.network import trace_policy
from rollyard.agents.nn.normalization import ObservationStatistics
from rollyard.agents.nn.sampling import sample_action
from rollyard.agents.ppo.networks import LOG_STD, PPONetworks, actor_and_features_of
from rollyard.core.protocols import Array, Arrays

if TYPE_CHECKING:
    from onnx import ModelProto

FEATURES = "features"


class PPOPolicy:
    is_on_policy = True

    def __init__(self, networks: PPONetworks, weights: Arrays) -> None:
        self._networks, self._spaces = networks, networks.spaces
        self._statistics = ObservationStatistics.from_weights(networks.features, weights)
        self._actor = networks.actor.bind(weights)
        self._std = np.exp(weights[LOG_STD]) if networks.model.means else None

    def initial_state(self, batch: int) -> Arrays:
        return {}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        head = self._actor(self._networks.inputs(observation, self._statistics))
        noise = None if deterministic else rng
        return sample_action(self._spaces, observation, head, self._std, noise), state

    def graph(self, deterministic: bool) -> "ModelProto":
        return trace_policy(self, self._spaces, deterministic)


class FeatureNotingPolicy(PPOPolicy):
    """Notes a shared CNN's features with each action, which saves the trainer a forward pass."""

    noted = (FEATURES,)

    def __init__(self, networks: PPONetworks, weights: Arrays) -> None:
        super().__init__(networks, weights)
        self._network = actor_and_features_of(networks.model)
        self._actor = self._network.bind(weights)

    def initial_state(self, batch: int) -> Arrays:
        return {FEATURES: self._network.blank_output[1].repeat(batch, axis=0)}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        head, features = self._actor(self._networks.inputs(observation, self._statistics))
        noise = None if deterministic else rng
        action = sample_action(self._spaces, observation, head, self._std, noise)
        return action, {FEATURES: features}


def collecting_policy(networks: PPONetworks, weights: Arrays) -> PPOPolicy:
    return (FeatureNotingPolicy if networks.model.shares_cnn else PPOPolicy)(networks, weights)
