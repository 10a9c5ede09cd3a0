"""SAC's policy, which squashes a Gaussian with tanh."""

from typing import TYPE_CHECKING

import numpy as np

from rollyard.agents.nn.network import trace_policy
from rollyard.agents.off_policy.scaling import Inputs
from rollyard.agents.sac.networks import ActorCritic, actor_network
from rollyard.core.protocols import Array, Arrays

if TYPE_CHECKING:
    from onnx import ModelProto


class SACPolicy:
    def __init__(self, model: ActorCritic, inputs: Inputs, weights: Arrays) -> None:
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
