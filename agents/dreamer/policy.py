"""The world models' policy: update the RSSM's state with the observation, and ask the actor."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from rollyard.agents.dreamer.config import DreamerConfig
from rollyard.agents.dreamer.networks import (
    UNIFORM_SHARE,
    Heads,
    Latent,
    feature,
    sample_latent,
    task_rssm,
)
from rollyard.agents.dreamer.preprocessing import DreamerInputs, Shapes
from rollyard.agents.nn.layers import NUMPY, Layers, Tensor, Tensors
from rollyard.agents.nn.network import Network, trace_policy
from rollyard.agents.nn.sampling import allowed_options, choose, split_head
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.actions import Mixed

if TYPE_CHECKING:
    from onnx import ModelProto


class DreamerPolicy:
    """When it acts deterministically, it also takes the mean of the RSSM's posterior."""

    def __init__(
        self, config: DreamerConfig, inputs: DreamerInputs, weights: Arrays, exploration: float = 0
    ) -> None:
        self._inputs, self._exploration = inputs, exploration
        self._shapes = shapes = inputs.shapes
        self._heads, self._sizes = Heads(config, shapes), _state_sizes(config, shapes)
        self._step = _acting_network(config, shapes).bind(weights)

    def initial_state(self, batch: int) -> Arrays:
        return {name: np.zeros((batch, size), np.float32) for name, size in self._sizes.items()}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        draw = np.zeros if deterministic else rng.standard_normal
        noise = {"noise": draw(state["stoch"].shape, np.float32)}
        (deter, stoch), actor = self._step(self._inputs.observation(observation) | state | noise)
        action = self._sample(actor, observation, None if deterministic else rng)
        return action, {"deter": deter, "stoch": stoch, "action": self._inputs.action(action)}

    def graph(self, deterministic: bool) -> "ModelProto":
        return trace_policy(self, self._inputs.spaces, deterministic)

    def _sample(self, actor: Array, observation: Arrays, rng: np.random.Generator | None) -> Array:
        actions = self._inputs.spaces.actions
        if isinstance(actions, Mixed):
            logits, rest = split_head(actor, self._shapes.one_hot)
            indices = self._discrete(logits, observation, rng)
            return actions.join(indices, self._continuous(rest, rng))
        if self._shapes.options:
            return self._discrete(actor, observation, rng)
        return self._continuous(actor, rng)

    def _discrete(
        self, actor: Array, observation: Arrays, rng: np.random.Generator | None
    ) -> Array:
        logits = actor.reshape(len(actor), len(self._shapes.options), -1)
        if rng:
            share = 1 - (1 - UNIFORM_SHARE) * (1 - self._exploration)
            logits = np.where(rng.random((*logits.shape[:2], 1)) < share, 0, logits)
        return choose(logits, allowed_options(self._inputs.spaces, observation), rng)

    def _continuous(self, actor: Array, rng: np.random.Generator | None) -> Array:
        mean, std = self._heads.before_tanh(NUMPY, actor)
        drawn = mean + std * rng.standard_normal(mean.shape, np.float32) if rng else mean
        action: Array = np.tanh(drawn)
        if rng and self._exploration:
            noise = self._exploration * rng.standard_normal(mean.shape, np.float32)
            action = np.clip(action + noise, -1, 1)
        return action


@functools.cache
def _acting_network(config: DreamerConfig, shapes: Shapes) -> Network:
    """A network holds no weights, so one serves every policy of its shape, compiled once."""
    rssm, heads = task_rssm(config, shapes), Heads(config, shapes)

    def step(layers: Layers, inputs: Tensors) -> tuple[Latent, Tensor]:
        embedding = rssm.embed(layers, rssm.encoders.targets(layers, inputs))
        deter = rssm.advance(layers, Latent(inputs["deter"], inputs["stoch"]), inputs["action"])
        posterior = rssm.posterior(layers, deter, embedding)
        latent = sample_latent(layers, deter, posterior, inputs["noise"])
        return latent, heads.actor(layers, feature(layers, latent))

    sizes = _state_sizes(config, shapes) | {"noise": config.stoch_size}
    return Network(step, shapes.observation | {name: (size,) for name, size in sizes.items()})


def _state_sizes(config: DreamerConfig, shapes: Shapes) -> dict[str, int]:
    return {"deter": config.deter_size, "stoch": config.stoch_size, "action": shapes.action}
