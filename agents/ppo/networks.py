"""PPO's actor and critic, and their inputs. They share no weights, except those of a CNN."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from rollyard.agents.nn.encoders import encode
from rollyard.agents.nn.features import VECTOR, Features
from rollyard.agents.nn.layers import Layers, Shape, Tensor, Tensors, WeightLayout
from rollyard.agents.nn.network import Network
from rollyard.agents.nn.normalization import ObservationStatistics, clipped
from rollyard.agents.ppo.config import PPOConfig
from rollyard.core.protocols import Arrays
from rollyard.core.seeds import derive
from rollyard.envs.observations import Image
from rollyard.envs.spaces import Spaces

LOG_STD = "spread.log_std"
"""The weight that holds a Gaussian's log standard deviation, which is the same in every state."""
_GAINS = {"action.kernel": 0.01, "value.kernel": 1.0}  # the policy starts near uniform


@dataclass(frozen=True)
class ActorCritic:
    """The two forward passes, with all that determines their shapes."""

    input_shapes: tuple[tuple[str, Shape], ...]
    images: tuple[Image, ...]
    widths: tuple[int, ...]
    activation: str
    options: Shape
    """`(part, option)` of the discrete parts of an action, or `()` if it has none."""
    means: int
    """The number of an action's continuous entries."""
    shares_cnn: bool
    """Whether the critic reads images through the actor's CNN."""

    @functools.cached_property
    def logits(self) -> int:
        return math.prod(self.options) if self.options else 0

    def actor(self, layers: Layers, inputs: Tensors) -> Tensor:
        """Return flat logits and then a Gaussian's means, `[row, output]`."""
        x = self._hidden(layers, "actor", inputs)
        return layers.dense("action", x, self.logits + self.means)

    def critic(self, layers: Layers, inputs: Tensors) -> Tensor:
        """Return the value, `[row]`."""
        value = layers.dense("value", self._hidden(layers, "critic", inputs), 1)
        return layers.ops.reshape(value, (-1,))

    def after_shared_cnn(self, layers: Layers, inputs: Tensors) -> tuple["ActorCritic", Tensors]:
        """Apply a shared CNN once. Returns the rest of the model, and its inputs."""
        if not self.shares_cnn:
            return self, inputs
        return self.without_cnn, {VECTOR: encode(layers, "actor", inputs, self.images)}

    def actor_and_features(self, layers: Layers, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """Return the actor's output, and the `[row, feature]` that a shared CNN has found."""
        rest, features = self.after_shared_cnn(layers, inputs)
        return rest.actor(layers, features), features[VECTOR]

    @property
    def without_cnn(self) -> "ActorCritic":
        """The model that takes a shared CNN's features as its vector."""
        return replace(self, images=(), shares_cnn=False)

    def _hidden(self, layers: Layers, name: str, inputs: Tensors) -> Tensor:
        x = encode(layers, "actor" if self.shares_cnn else name, inputs, self.images)
        for index, width in enumerate(self.widths):
            x = layers.dense(f"{name}_{index}", x, width, self.activation)
        return x


class PPONetworks:
    """The networks for a config and its spaces, with the inputs that acting and learning share."""

    def __init__(self, config: PPOConfig, spaces: Spaces) -> None:
        self.spaces = spaces
        normalized = config.normalization(spaces).observations
        self.features = features = Features(spaces, (0, 1) if normalized else None)
        self.has_statistics = normalized and bool(features.size or features.standardized_images)
        shapes = tuple(features.shapes.items())
        options = spaces.choices.options.shape if spaces.choices else ()
        means = spaces.continuous.size if spaces.continuous else 0
        shares = config.share_features_extractor and bool(features.images) and spaces.version > 1
        self.model = ActorCritic(
            shapes, features.images, config.net_arch, config.activation, options, means, shares
        )
        self.actor, self.critic = networks_of(self.model)
        self.layout = joint_layout(self.model)

    def inputs(self, observation: Arrays, statistics: ObservationStatistics) -> Arrays:
        if self.has_statistics:
            return statistics.inputs(observation, clipped)
        return self.features.inputs(observation)

    def initial_weights(self, seed: int, log_std: float) -> Arrays:
        """Return orthogonal kernels and zero biases, as Stable-Baselines3 starts with."""
        from keras.initializers import Orthogonal

        weights = {}
        for name, shape in self.layout.shapes.items():
            if name.endswith(".kernel"):
                gain = _GAINS.get(name, math.sqrt(2))
                weights[name] = np.asarray(Orthogonal(gain, derive(seed, name))(shape))
            else:
                weights[name] = np.full(shape, log_std if name == LOG_STD else 0, np.float32)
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
def actor_and_features_of(model: ActorCritic) -> Network:
    return Network(model.actor_and_features, dict(model.input_shapes))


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
