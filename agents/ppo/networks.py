"""PPO's actor and critic, and their inputs. They share no weights, except an extractor's."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rollyard.agents.nn.encoders import encode
from rollyard.agents.nn.features import VECTOR, Features
from rollyard.agents.nn.layers import Layers, Shape, Tensor, Tensors, WeightLayout
from rollyard.agents.nn.network import Network
from rollyard.agents.nn.normalization import ObservationStatistics, clipped
from rollyard.agents.nn.user_encoder import UserEncoder
from rollyard.agents.ppo.config import PPOConfig
from rollyard.core.protocols import Arrays
from rollyard.core.seeds import derive
from rollyard.envs.agents import AGENT
from rollyard.envs.observations import Image
from rollyard.envs.portable.joint_env import STATE
from rollyard.envs.spaces import Spaces

LOG_STD = "spread.log_std"
"""The weight that holds a Gaussian's log standard deviation, which is the same in every state."""
MEMORY = {"actor": "memory", "critic": "critic_memory"}
"""For each network, the name of its GRU, and of that GRU's state among inputs and notes."""
BEFORE = "before."
"""Starts the name of a note that holds a GRU's state from before the step."""
FEATURES = "features"
"""The note that holds what a shared extractor has found."""
_GAINS = {"action": 0.01, "value": 1.0} | dict.fromkeys(MEMORY.values(), 1.0)
"""By layer. The policy starts near uniform."""


@dataclass(frozen=True)
class ActorCritic:
    """The two forward passes, with all that determines their shapes."""

    input_shapes: tuple[tuple[str, Shape], ...]
    images: tuple[Image, ...]
    encoder: UserEncoder | None
    actor_widths: Shape
    critic_widths: Shape
    activation: str
    options: Shape
    """`(part, option)` of the discrete parts of an action, or `()` if it has none."""
    means: int
    """The number of an action's continuous entries."""
    shares_extractor: bool
    """Whether the critic reads observations through the actor's CNN or encoder."""
    memory_size: int
    """The width of the actor's GRU and of the critic's, or 0 without memory."""
    sequence_length: int
    has_agent_id: bool
    """Whether the input `AGENT`, a one-hot vector, follows the features of the observation."""
    state_size: int
    """The numbers in the input `STATE`, which only the critic's hidden layers read."""

    @functools.cached_property
    def logits(self) -> int:
        return math.prod(self.options) if self.options else 0

    def actor(self, layers: Layers, inputs: Tensors) -> Tensor:
        """Return flat logits and then a Gaussian's means, `[row, output]`."""
        x = self._hidden(layers, "actor", inputs, self.actor_widths)
        return layers.dense("action", x, self.logits + self.means)

    def critic(self, layers: Layers, inputs: Tensors) -> Tensor:
        """Return the value, `[row]`."""
        value = layers.dense("value", self._hidden(layers, "critic", inputs, self.critic_widths), 1)
        return layers.ops.reshape(value, (-1,))

    def features(self, layers: Layers, network: str, inputs: Tensors) -> Tensor:
        """Return the `[row, feature]` that the actor or the critic finds in one observation."""
        owner = "actor" if self.shares_extractor else network
        x = encode(layers, owner, inputs, self.images, self.encoder)
        return layers.ops.concatenate([x, inputs[AGENT]], axis=-1) if self.has_agent_id else x

    def remember(self, layers: Layers, network: str, inputs: Tensors) -> Tensor:
        """Return the actor's or the critic's memory after the observation."""
        name = MEMORY[network]
        return layers.gru(name, self.features(layers, network, inputs), inputs[name])

    def after_shared_extractor(
        self, layers: Layers, inputs: Tensors
    ) -> tuple["ActorCritic", Tensors]:
        """Apply a shared extractor once. Returns the rest of the model, and its inputs."""
        if not self.shares_extractor:
            return self, inputs
        return self._without_extractor, inputs | {VECTOR: self.features(layers, "actor", inputs)}

    @property
    def heads(self) -> "ActorCritic":
        """The layers after any extractor and memory, whose output they take as their vector."""
        return replace(self._without_extractor, memory_size=0)

    @property
    def _without_extractor(self) -> "ActorCritic":
        return replace(self, images=(), encoder=None, shares_extractor=False, has_agent_id=False)

    def play(self, layers: Layers, inputs: Tensors) -> tuple[Tensor, Tensors]:
        """With memory: return the actor's output, and its next state."""
        memory = self.remember(layers, "actor", inputs)
        return self.heads.actor(layers, {VECTOR: memory}), {MEMORY["actor"]: memory}

    def collect(self, layers: Layers, inputs: Tensors) -> tuple[Tensor, Tensors]:
        """With memory or a shared extractor: return the actor's output, and the trainer's notes."""
        rest, inputs = self.after_shared_extractor(layers, inputs)
        if not self.memory_size:
            return rest.actor(layers, inputs), {FEATURES: inputs[VECTOR]}
        head, notes = rest.play(layers, inputs)
        notes[MEMORY["critic"]] = rest.remember(layers, "critic", inputs)
        return head, notes | {BEFORE + name: inputs[name] for name in MEMORY.values()}

    def _hidden(self, layers: Layers, network: str, inputs: Tensors, widths: Shape) -> Tensor:
        x = (self.remember if self.memory_size else self.features)(layers, network, inputs)
        if network == "critic" and self.state_size:
            x = layers.ops.concatenate([x, inputs[STATE]], axis=-1)
        for index, width in enumerate(widths):
            x = layers.dense(f"{network}_{index}", x, width, self.activation)
        return x


class PPONetworks:
    """The networks for a config and its spaces, with the inputs that acting and learning share."""

    def __init__(
        self,
        config: PPOConfig,
        spaces: Spaces,
        encoder: UserEncoder | None = None,
        state_size: int = 0,
    ) -> None:
        """`state_size` is that of a multi-agent environment's `state()`. Acting never needs it."""
        self.spaces = spaces
        normalized = config.normalization(spaces).observations
        self.features = features = Features(spaces, (0, 1) if normalized else None)
        self.has_statistics = normalized and bool(features.size or features.standardized_images)
        memory_size = config.memory_size if config.memory else 0
        states = dict.fromkeys(MEMORY.values(), (memory_size,)) if memory_size else {}
        self._agent_ids = np.arange(len(spaces.shared_by)) if len(spaces.shared_by) > 1 else None
        others = {} if self._agent_ids is None else {AGENT: self._agent_ids.shape}
        others |= {STATE: (state_size,)} if state_size else {}
        shapes = tuple((features.shapes | states | others).items())
        options = spaces.choices.options.shape if spaces.choices else ()
        means = spaces.continuous.size if spaces.continuous else 0
        can_share = bool(encoder or (features.images and spaces.version > 1))
        self.model = ActorCritic(
            shapes,
            features.images,
            encoder,
            *config.widths,
            config.activation,
            options,
            means,
            config.share_features_extractor and can_share,
            memory_size,
            config.sequence_length,
            AGENT in others,
            state_size,
        )
        self.actor, self.critic = networks_of(self.model)
        self.layout = joint_layout(self.model)

    @classmethod
    def stored(cls, config: PPOConfig, spaces: Spaces, weights: Arrays) -> Self:
        """For a policy, which takes any encoder from its weights."""
        return cls(config, spaces, UserEncoder.stored_in(weights))

    def inputs(self, observation: Arrays, statistics: ObservationStatistics) -> Arrays:
        if self.has_statistics:
            inputs = statistics.inputs(observation, clipped)
        else:
            inputs = self.features.inputs(observation)
        if self._agent_ids is not None:
            inputs[AGENT] = (observation[AGENT][:, None] == self._agent_ids).astype(np.float32)
        return inputs | {STATE: observation[STATE]} if STATE in observation else inputs

    def initial_weights(self, seed: int, log_std: float) -> Arrays:
        """Return orthogonal kernels and zero biases, as Stable-Baselines3 starts with."""
        from keras.initializers import Orthogonal

        weights = {}
        for name, shape in self.layout.shapes.items():
            if name.endswith(".kernel"):
                gain = _GAINS.get(name.partition(".")[0], math.sqrt(2))
                weights[name] = np.asarray(Orthogonal(gain, derive(seed, name))(shape))
            else:
                weights[name] = np.full(shape, log_std if name == LOG_STD else 0, np.float32)
        if encoder := self.model.encoder:
            for network in ["actor"] if self.model.shares_extractor else ["actor", "critic"]:
                weights |= encoder.initial_weights(network, seed)
        return weights


@functools.cache
def networks_of(model: ActorCritic) -> tuple[Network, Network]:
    """A network holds no weights, so one serves every policy of its shape, compiled once."""
    actor, critic = (Network(x, dict(model.input_shapes)) for x in (model.actor, model.critic))
    log_std: dict[str, Shape] = {LOG_STD: (model.means,)} if model.means else {}
    actor.layout = WeightLayout(_in_stored_order(actor.layout.shapes) | log_std)
    critic.layout = WeightLayout(_in_stored_order(critic.layout.shapes))
    return actor, critic


@functools.cache
def stateful_network(model: ActorCritic, is_collecting: bool) -> Network:
    return Network(model.collect if is_collecting else model.play, dict(model.input_shapes))


def joint_layout(model: ActorCritic) -> WeightLayout:
    actor, critic = networks_of(model)
    return WeightLayout(actor.layout.shapes | critic.layout.shapes)


def _in_stored_order(shapes: dict[str, Shape]) -> dict[str, Shape]:
    """Order the weights as checkpoints hold Adam's moments: the CNNs' deepest layers first."""

    def depth(name: str) -> int:
        cnn = name.rpartition("_")[0] + "_"
        layers = [other for other in shapes if "_image_" in name and other.startswith(cnn)]
        return (len(layers) - layers.index(name) + 1) // 2 if layers else 0

    return {name: shapes[name] for name in sorted(shapes, key=depth, reverse=True)}
