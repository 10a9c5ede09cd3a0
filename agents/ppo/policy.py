"""PPO's policy, which samples from the actor's output."""

from typing import TYPE_CHECKING

import numpy as np

from rollyard.agents.nn.layers import NUMPY
from rollyard.agents.nn.network import trace_policy
from rollyard.agents.nn.normalization import Normalizer, ObservationStatistics
from rollyard.agents.nn.sampling import allowed_options, sample_action
from rollyard.agents.ppo.config import PPOConfig
from rollyard.agents.ppo.networks import LOG_STD, PPONetworks, stateful_network
from rollyard.core.protocols import Array, Arrays, BatchPolicy
from rollyard.envs.joint_policy import JointPolicy, agent_types, of_type
from rollyard.envs.spaces import Spaces

if TYPE_CHECKING:
    from onnx import ModelProto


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


class StatefulPPOPolicy(PPOPolicy):
    """Has memory, or notes a shared extractor's features, which saves the trainer a pass."""

    def __init__(self, networks: PPONetworks, weights: Arrays, is_collecting: bool) -> None:
        super().__init__(networks, weights)
        network = stateful_network(networks.model, is_collecting)
        self._step, self._blank_state = network.bind(weights), network.blank_output[1]
        self.noted = tuple(self._blank_state) if is_collecting else ()

    def initial_state(self, batch: int) -> Arrays:
        return {key: NUMPY.zeros((batch, x.shape[1])) for key, x in self._blank_state.items()}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        head, state = self._step(self._networks.inputs(observation, self._statistics) | state)
        noise = None if deterministic else rng
        return sample_action(self._spaces, observation, head, self._std, noise), state


class EstimatingPolicy(PPOPolicy):
    """With memory, its state holds the critic's too."""

    def __init__(self, networks: PPONetworks, weights: Arrays, scales_rewards: bool) -> None:
        super().__init__(networks, weights)
        self._policy = policy_of(networks, weights, is_collecting=bool(networks.model.memory_size))
        self._critic, self._reward_scale = networks.critic.bind(weights), 1.0
        if scales_rewards:
            self._reward_scale = Normalizer.from_weights(weights, "return").std.item() or 1.0

    def initial_state(self, batch: int) -> Arrays:
        return self._policy.initial_state(batch)

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        return self._policy.act(observation, state, rng, deterministic)

    def probabilities(self, observation: Arrays, state: Arrays) -> Array:
        head = self._actor(self._networks.inputs(observation, self._statistics) | state)
        logits = head[:, : self._networks.model.logits].reshape(-1, *self._networks.model.options)
        logits = np.where(allowed_options(self._spaces, observation), logits, -np.inf)
        odds = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=float)
        return np.asarray(odds / odds.sum(axis=-1, keepdims=True))

    def values(self, observation: Arrays, state: Arrays) -> Array:
        scaled = self._critic(self._networks.inputs(observation, self._statistics) | state)
        return np.asarray(scaled * self._reward_scale)


def policy_of(networks: PPONetworks, weights: Arrays, is_collecting: bool = False) -> PPOPolicy:
    """The policy that plays, or the one that collects steps to learn from. They act alike."""
    if networks.model.memory_size or (is_collecting and networks.model.shares_extractor):
        return StatefulPPOPolicy(networks, weights, is_collecting)
    return PPOPolicy(networks, weights)


def stored_policy(
    config: PPOConfig, spaces: Spaces, weights: Arrays, is_collecting: bool = False
) -> BatchPolicy:
    """The policy that weights alone give, for one agent or for several."""
    if not spaces.agents:
        return policy_of(PPONetworks.stored(config, spaces, weights), weights, is_collecting)
    return JointPolicy(
        [
            (own, stored_policy(config, own.spaces, of_type(weights, index), is_collecting))
            for index, own in enumerate(agent_types(spaces))
        ]
    )
