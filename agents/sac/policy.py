"""SAC's policy, which squashes a Gaussian with tanh."""

from typing import TYPE_CHECKING

import numpy as np

from rollyard.agents.nn.layers import NumPyLayers
from rollyard.agents.nn.network import trace_policy
from rollyard.agents.off_policy.scaling import Inputs, stored_reward_scale
from rollyard.agents.sac.networks import SUPPORT, SACNetworks, actor_network
from rollyard.core.protocols import Array, Arrays

if TYPE_CHECKING:
    from onnx import ModelProto


class SACPolicy:
    def __init__(self, model: SACNetworks, inputs: Inputs, weights: Arrays) -> None:
        self._inputs, self._actor = inputs, actor_network(model).bind(weights)

    def initial_state(self, batch: int) -> Arrays:
        return {}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        mean, log_std = self._actor(self._inputs.of(observation))
        if deterministic:
            return np.tanh(mean), state
        return np.tanh(mean + np.exp(log_std) * rng.standard_normal(mean.shape, np.float32)), state

    def graph(self, deterministic: bool) -> "ModelProto":
        return trace_policy(self, self._inputs.spaces, deterministic)


class EstimatingSACPolicy(SACPolicy):
    """A value is the lowest critic's, for the deterministic action, with the entropy bonus."""

    def __init__(self, model: SACNetworks, inputs: Inputs, weights: Arrays) -> None:
        super().__init__(model, inputs, weights)
        self._model, self._reward_scale = model, stored_reward_scale(weights)
        stacked = {name: x for name, x in weights.items() if name.startswith("critic.")}
        self._critics = [
            NumPyLayers(weights | dict(zip(stacked, own, strict=True)))
            for own in zip(*stacked.values(), strict=True)
        ]

    def probabilities(self, observation: Arrays, state: Arrays) -> Array:
        raise TypeError("SAC's actions have no discrete parts.")

    def values(self, observation: Arrays, state: Arrays) -> Array:
        model, critics = self._model, self._critics
        features = model.features(critics[0], self._inputs.of(observation))
        action = np.tanh(model.actor(critics[0], features)[0])
        outputs = np.array([model.critic(layers, features, action) for layers in critics])
        if model.is_categorical:
            odds = np.exp(outputs - outputs.max(axis=-1, keepdims=True))
            outputs = odds @ SUPPORT[:, None] / odds.sum(axis=-1, keepdims=True)
        return np.asarray(outputs[..., 0].min(axis=0) * self._reward_scale)
