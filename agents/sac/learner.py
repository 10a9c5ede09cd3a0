"""One update of SAC: the critics, and then, if it is their turn, the actor and the temperature."""

import functools
import math
from typing import Any

import numpy as np
from keras import ops

from rollyard.agents.nn.layers import NUMPY, Layers, Tensor, Tensors, WeightLayout
from rollyard.agents.nn.sgd import Batch
from rollyard.agents.off_policy.learner import CRITIC, OffPolicyLearner, OffPolicyState, Terms
from rollyard.agents.replay.transitions import Transitions
from rollyard.agents.sac import losses
from rollyard.agents.sac.config import SACConfig
from rollyard.agents.sac.losses import LossReport
from rollyard.agents.sac.networks import SACNetworks, actor_network, critic_network
from rollyard.core.protocols import Arrays
from rollyard.core.seeds import derive
from rollyard.envs.spaces import Spaces

ACTOR, ENCODER, TEMPERATURE = "actor", "encoder", "temperature"
LOG_ALPHA = "temperature.log"
_MOMENTUM = 0.99  # of batch normalisation's running statistics, for each update of the critics


class SACLearner(OffPolicyLearner):
    """A weight's name starts with its group. Only the critics' loss trains the encoder."""

    terms = ("critic_loss", "target_value", "clip_fraction", "ent_coef", "actor_loss", "entropy")

    def __init__(self, config: SACConfig, model: SACNetworks, first_temperature: float) -> None:
        self.config, self.model, self._first_temperature = config, model, first_temperature
        self._actor, self._critic = actor_network(model), critic_network(model)
        one_critic = _of_group(CRITIC, self._critic.layout.shapes)
        shapes = {
            ENCODER: _of_group(ENCODER, self._actor.layout.shapes),
            ACTOR: _of_group(ACTOR, self._actor.layout.shapes),
            # A vector becomes `[critic, 1, unit]`, so that it applies to all rows.
            CRITIC: {name: (config.n_critics, *(1, *x)[-2:]) for name, x in one_critic.items()},
            TEMPERATURE: {LOG_ALPHA: (1,)},
        }
        layouts = {group: WeightLayout(named) for group, named in shapes.items() if named}
        super().__init__(layouts, self._actor.convolutional)
        self._encoder = [ENCODER] if ENCODER in layouts else []
        self.acting = [*self._encoder, ACTOR]

    def initial_weights(self, seed: int) -> Arrays:
        weights = self._actor.initial_weights(seed)
        if self.model.encoder:
            weights |= self.model.encoder.initial_weights(ENCODER, seed)
        critics = [
            self._critic.initial_weights(derive(seed, CRITIC, index))
            for index in range(self.config.n_critics)
        ]
        for name, shape in self.layouts[CRITIC].shapes.items():
            weights[name] = np.stack([critic[name] for critic in critics]).reshape(shape)
        if self.config.weight_norm:
            weights |= _unit_kernels(_of_group(ACTOR, weights) | _of_group(CRITIC, weights), NUMPY)
        return weights | {LOG_ALPHA: np.full(1, math.log(self._first_temperature), np.float32)}

    def agent_batch(
        self, spaces: Spaces, transitions: Transitions, rng: np.random.Generator
    ) -> Arrays:
        noise, next_noise = rng.standard_normal((2, *transitions.action.shape), np.float32)
        return {"numbers": transitions.action, "noise": noise, "next_noise": next_noise}

    def one_update(self, state: OffPolicyState, batch: Batch) -> tuple[OffPolicyState, Terms]:
        if isinstance(self.config.ent_coef, str):
            alpha = ops.exp(state.vectors[TEMPERATURE][0])
        else:
            alpha = self.config.ent_coef / batch["reward_scale"]
        is_actors_turn = state.moments[CRITIC].steps % self.config.policy_delay == 0
        state, terms, features = self._update_critics(state, batch, alpha)
        terms |= {"ent_coef": alpha * batch["reward_scale"]}

        def with_actor() -> tuple[OffPolicyState, Terms]:
            updated, more = self._update_actor(state, batch, features, alpha)
            return updated, self.reported(terms | more)

        if self.config.policy_delay == 1:
            return with_actor()
        result: tuple[OffPolicyState, Terms]
        result = ops.cond(is_actors_turn, with_actor, lambda: (state, self.reported(terms)))
        return result

    def cloning_update(self, state: OffPolicyState, batch: Batch) -> tuple[OffPolicyState, Tensor]:
        loss = functools.partial(losses.cloning_loss, self.model, batch=batch)
        state, report = self.step(state, self.acting, loss, batch["learning_rate"])
        return self._normalized(state, ACTOR, report, _MOMENTUM), report.terms["cloning_loss"]

    def _update_critics(
        self, state: OffPolicyState, batch: Batch, alpha: Tensor
    ) -> tuple[OffPolicyState, Tensors, Tensor]:
        """Also returns the features of the batch's observations, for the actor to use."""
        model, target = self.model, self.layers({CRITIC: state.target})
        next_features = model.features(self.layers(state.vectors), batch["next_inputs"])

        def loss(layers: Layers) -> tuple[Tensor, tuple[LossReport, Tensor]]:
            features = model.features(layers, batch["inputs"])
            value, report = losses.critic_loss(
                model, layers, target, batch, features, next_features, alpha
            )
            return value, (report, features)

        groups = [*self._encoder, CRITIC]
        state, (report, features) = self.step(state, groups, loss, batch["learning_rate"])
        return self._normalized(state, CRITIC, report, _MOMENTUM), report.terms, features

    def _update_actor(
        self, state: OffPolicyState, batch: Batch, features: Tensor, alpha: Tensor
    ) -> tuple[OffPolicyState, Tensors]:
        config = self.config
        is_learned = isinstance(config.ent_coef, str)
        goal = config.target_entropy
        if goal is None:
            goal = -config.target_entropy_scale * self.model.action_size

        def loss(layers: Layers) -> tuple[Tensor, LossReport]:
            value, report = losses.actor_loss(self.model, layers, batch, features, alpha)
            log_alpha = layers.weights[LOG_ALPHA][0]
            return value + losses.temperature_loss(log_alpha, report.terms["entropy"], goal), report

        groups = [ACTOR, TEMPERATURE] if is_learned else [ACTOR]
        state, report = self.step(state, groups, loss, batch["learning_rate"])
        return self._normalized(state, ACTOR, report, _MOMENTUM**config.policy_delay), report.terms

    def _normalized(
        self, state: OffPolicyState, group: str, report: LossReport, momentum: float
    ) -> OffPolicyState:
        """After a group's step, move its running statistics and normalise its kernels."""
        if not (self.config.batch_norm or self.config.weight_norm):
            return state
        weights = self.layouts[group].unflatten(state.vectors[group], ops=ops)
        for name, found in report.statistics.items():
            weights[name] = momentum * weights[name] + (1 - momentum) * found
        if self.config.weight_norm:
            weights |= _unit_kernels(weights, ops)
        vector = ops.concatenate([ops.reshape(x, (-1,)) for x in weights.values()])
        return state._replace(vectors=state.vectors | {group: vector})


learner_for = functools.cache(SACLearner)


def _of_group(group: str, by_name: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in by_name.items() if name.startswith(group)}


def _unit_kernels(weights: Tensors, ops: Any) -> Tensors:
    """Return the kernels, with each unit's incoming weights scaled to a length of 1."""
    return {
        name: x * ops.rsqrt(ops.sum(ops.square(x), axis=-2, keepdims=True) + 1e-12)
        for name, x in weights.items()
        if name.endswith(".kernel")
    }
