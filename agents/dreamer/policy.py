"""Acting: take the observation into the state, and ask the actor. Only images need Keras."""

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rollyard.agents.dreamer.config import DreamerConfig
from rollyard.agents.dreamer.heads import UNIFORM_SHARE, Heads
from rollyard.agents.dreamer.preprocessing import DreamerInputs, Shapes
from rollyard.agents.dreamer.rssm import Latent, Stream, feature, sampled, task_stream
from rollyard.agents.nn.layers import NUMPY, Layers, Tensor
from rollyard.agents.nn.sampling import allowed_options, choose
from rollyard.core.libraries import import_quietly
from rollyard.core.protocols import Array, Arrays

if TYPE_CHECKING:
    from onnx import ModelProto

_ACTING = ("model.encoder.", "model.rssm.", "actor.")


class DreamerPolicy:
    """A deterministic action samples nothing, not even the state."""

    def __init__(
        self, config: DreamerConfig, inputs: DreamerInputs, weights: Arrays, exploration: float = 0
    ) -> None:
        self._inputs = inputs
        self._shapes = shapes = inputs.shapes
        self._stream, self._heads = task_stream(config, shapes), Heads(config, shapes)
        self._exploration = exploration
        needed = {name: array for name, array in weights.items() if name.startswith(_ACTING)}
        self._layers = Layers(needed, NUMPY)
        if shapes.images:
            import_quietly("keras")
            from rollyard.agents.nn.backend import to_device

            self._perceive = functools.partial(_compiled(config, shapes), to_device(needed))
        else:
            self._perceive = functools.partial(_perceive, self._stream, self._heads, self._layers)

    def initial_state(self, batch: int) -> Arrays:
        sizes = (self._stream.deter_size, self._stream.stoch_size, self._shapes.action)
        named = zip(("deter", "stoch", "action"), sizes, strict=True)
        return {name: np.zeros((batch, size), np.float32) for name, size in named}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        shape = state["stoch"].shape
        noise = (
            np.zeros(shape, np.float32) if deterministic else rng.standard_normal(shape, np.float32)
        )
        (deter, stoch), actor = self._perceive(self._inputs.observation(observation), state, noise)
        chance = None if deterministic else rng
        if self._shapes.options:
            action = self._choice(actor, observation, chance)
        else:
            action = self._amount(actor, chance)
        return action, {"deter": deter, "stoch": stoch, "action": self._inputs.action(action)}

    def graph(self, deterministic: bool) -> "ModelProto":
        from rollyard.agents.nn.onnx.tracing import TRACED, traced

        twin, layers = copy.copy(self), Layers(self._layers.weights, TRACED)
        twin._perceive = functools.partial(_perceive, self._stream, self._heads, layers)
        return traced(twin.act, self._inputs.spaces, self.initial_state(1), deterministic)

    def _choice(self, actor: Array, observation: Arrays, rng: np.random.Generator | None) -> Array:
        logits = actor.reshape(len(actor), len(self._shapes.options), -1)
        if rng:
            share = 1 - (1 - UNIFORM_SHARE) * (1 - self._exploration)
            logits = np.where(rng.random((*logits.shape[:2], 1)) < share, 0, logits)
        return choose(logits, allowed_options(self._inputs.spaces, observation), rng)

    def _amount(self, actor: Array, rng: np.random.Generator | None) -> Array:
        mean, std = self._heads.before_tanh(self._layers, actor)
        action: Array = np.tanh(
            mean + std * rng.standard_normal(mean.shape, np.float32) if rng else mean
        )
        if rng and self._exploration:
            noise = self._exploration * rng.standard_normal(mean.shape, np.float32)
            action = np.clip(action + noise, -1, 1)
        return action


def _perceive(
    stream: Stream, heads: Heads, layers: Layers, inputs: Arrays, state: Arrays, noise: Tensor
) -> tuple[Latent, Tensor]:
    embedding = stream.embed(layers, stream.encoders.targets(layers, inputs))
    deter = stream.advance(layers, Latent(state["deter"], state["stoch"]), state["action"])
    latent = sampled(layers, deter, stream.posterior(layers, deter, embedding), noise)
    return latent, heads.actor(layers, feature(layers, latent))


@functools.cache
def _compiled(config: DreamerConfig, shapes: Shapes) -> Callable[..., Any]:
    """It holds no weights, so one serves every policy of its shape."""
    from keras import ops

    from rollyard.agents.nn import backend

    def perceive(weights: Arrays, *arguments: Any) -> tuple[Latent, Tensor]:
        stream, heads = task_stream(config, shapes), Heads(config, shapes)
        return _perceive(stream, heads, Layers(weights, ops), *arguments)

    return backend.compiled(perceive, convolutional=True)
