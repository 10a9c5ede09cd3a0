"""DQN's policy: the best allowed action or, with a small chance, any allowed action."""

from typing import TYPE_CHECKING

import numpy as np

from rollyard.agents.dqn.config import EXPLORATION_RATE
from rollyard.agents.dqn.networks import QNetwork, acting_network
from rollyard.agents.nn.network import Network, trace_policy
from rollyard.agents.nn.sampling import allowed_options, choose
from rollyard.agents.off_policy.scaling import Inputs, stored_reward_scale
from rollyard.core.protocols import Array, Arrays

if TYPE_CHECKING:
    from onnx import ModelProto


class DQNPolicy:
    def __init__(self, model: QNetwork, inputs: Inputs, weights: Arrays) -> None:
        self._inputs, self._spaces = inputs, inputs.spaces
        self._advantages = acting_network(model).bind(weights)
        self._exploration_rate = weights[EXPLORATION_RATE].item()
        self._allows_all = not self._spaces.mask and model.options.all()

    def initial_state(self, batch: int) -> Arrays:
        return {}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        scores = self._advantages(self._inputs.of(observation))
        if not deterministic:
            explores = rng.random((len(scores), 1, 1)) < self._exploration_rate
            scores = np.where(explores, rng.random(scores.shape), scores)
        allowed = None if self._allows_all else allowed_options(self._spaces, observation)
        return choose(scores, allowed, None), state

    def graph(self, deterministic: bool) -> "ModelProto":
        return trace_policy(self, self._spaces, deterministic)


class EstimatingDQNPolicy(DQNPolicy):
    def __init__(self, model: QNetwork, inputs: Inputs, weights: Arrays) -> None:
        super().__init__(model, inputs, weights)
        self._q_values = Network(model.q_values, dict(model.input_shapes)).bind(weights)
        self._reward_scale = stored_reward_scale(weights)

    def probabilities(self, observation: Arrays, state: Arrays) -> Array:
        q_values, rate = self._allowed_q_values(observation), self._exploration_rate
        is_best = np.arange(q_values.shape[-1]) == q_values.argmax(axis=-1)[..., None]
        allowed = np.isfinite(q_values)
        return np.asarray((1 - rate) * is_best + rate * allowed / allowed.sum(-1, keepdims=True))

    def values(self, observation: Arrays, state: Arrays) -> Array:
        best = self._allowed_q_values(observation).max(axis=-1)
        return np.asarray(best.sum(axis=-1) * self._reward_scale)

    def _allowed_q_values(self, observation: Arrays) -> Array:
        q_values = self._q_values(self._inputs.of(observation))
        return np.where(allowed_options(self._spaces, observation), q_values, -np.inf)
