"""One update of DQN."""

import functools

import numpy as np

from rollyard.agents.dqn import losses
from rollyard.agents.dqn.config import DQNConfig
from rollyard.agents.dqn.networks import QNetwork
from rollyard.agents.nn.layers import Tensor
from rollyard.agents.nn.network import Network
from rollyard.agents.nn.sampling import allowed_options
from rollyard.agents.nn.sgd import Batch
from rollyard.agents.off_policy.learner import CRITIC, OffPolicyLearner, OffPolicyState, Terms
from rollyard.agents.replay.transitions import Transitions
from rollyard.core.protocols import Arrays
from rollyard.envs.spaces import Spaces


class DQNLearner(OffPolicyLearner):
    terms = ("loss", "target_value")
    acting = (CRITIC,)

    def __init__(self, config: DQNConfig, model: QNetwork) -> None:
        self.config, self.model = config, model
        self._network = Network(model.q_values, dict(model.input_shapes))
        super().__init__({CRITIC: self._network.layout}, self._network.convolutional)

    def initial_weights(self, seed: int) -> Arrays:
        own = self.model.encoder.initial_weights("q", seed) if self.model.encoder else {}
        return self._network.initial_weights(seed) | own

    def agent_batch(
        self, spaces: Spaces, transitions: Transitions, rng: np.random.Generator
    ) -> Arrays:
        options = self.model.options
        allowed = allowed_options(spaces, transitions.next_observation)
        if spaces.mask:  # an episode's last mask may allow nothing, though its state has a value
            allowed = np.where(allowed.any(axis=-1, keepdims=True), allowed, options)
        allowed = np.broadcast_to(allowed, (len(transitions.action), *options.shape))
        return {"indices": transitions.action, "next_allowed": allowed}

    def one_update(self, state: OffPolicyState, batch: Batch) -> tuple[OffPolicyState, Terms]:
        model, following = self.model, batch["next_inputs"]
        choosing = valuing = model.q_values(self.layers({CRITIC: state.target}), following)
        if self.config.double_q:
            choosing = model.advantages(self.layers(state.vectors), following)
        target = losses.td_target(batch, choosing, valuing)
        loss = functools.partial(losses.td_loss, model, batch=batch, target=target)
        rate, norm = batch["learning_rate"], self.config.max_grad_norm
        state, terms = self.step(state, [CRITIC], loss, rate, norm)
        return state, self.reported(terms)

    def cloning_update(self, state: OffPolicyState, batch: Batch) -> tuple[OffPolicyState, Tensor]:
        loss = functools.partial(losses.cloning_loss, self.model, batch=batch)
        rate, norm = batch["learning_rate"], self.config.max_grad_norm
        state, terms = self.step(state, [CRITIC], loss, rate, norm)
        return state, terms["cloning_loss"]


learner_for = functools.cache(DQNLearner)
