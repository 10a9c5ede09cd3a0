"""Deep Q-learning in Keras, with a replay buffer, a target network and ONNX export."""

from typing import Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from rollyard.extending import (
    AgentConfig,
    Arrays,
    Experience,
    Features,
    InputError,
    Layers,
    LearnsFromDemonstrations,
    Network,
    Pause,
    Replay,
    Spaces,
    State,
    allowed_options,
    choose,
    encode,
    episode_rows,
    generator,
    head_shape,
    row_layout,
    trace_policy,
    why_keras_is_inexact,
)


class QConfig(AgentConfig, LearnsFromDemonstrations):
    n_steps: PositiveInt = 32
    """Steps that each environment takes between updates."""
    gradient_steps: PositiveInt = 128
    """Gradient steps in an update. The target network is copied before each update."""
    batch_size: PositiveInt = 64
    buffer_size: PositiveInt = 100_000
    learning_rate: PositiveFloat = 1e-3
    gamma: float = Field(default=0.99, ge=0, le=1)
    temperature: PositiveFloat = 0.2
    """The agent explores by sampling from the softmax of its Q-values over this."""
    net_arch: tuple[PositiveInt, ...] = (64, 64)

    def trainer(self, spaces: Spaces, experience: Experience, seed: int, steps: int) -> "QTrainer":
        return QTrainer(QFunction(self, spaces), experience, seed)

    def policy(self, spaces: Spaces, weights: Arrays) -> "QPolicy":
        return QPolicy(QFunction(self, spaces), weights)

    def steps_per_update(self) -> int:
        return self.n_steps

    def check(self, spaces: Spaces, env_count: int) -> None:
        if len(head_shape(spaces)) == 1:
            raise InputError("agent.kind: q needs discrete actions. Choose ppo.")

    def misfits(self, source: Self) -> list[str]:
        return [] if self.net_arch == source.net_arch else ["net_arch"]

    def why_inexact(self) -> str | None:
        return why_keras_is_inexact()


class QFunction:
    """The network and its loss. Each part of an action has its own Q-values."""

    def __init__(self, config: QConfig, spaces: Spaces) -> None:
        self.config, self.spaces = config, spaces
        self.features, self.shape = Features(spaces), head_shape(spaces)
        self.network = Network(self.forward, self.features.shapes)

    def forward(self, layers: Layers, inputs: dict[str, Any]) -> Any:
        """Q-values `[row, part, option]`. This one function learns, acts and is exported."""
        x = encode(layers, "q", inputs, self.features.images)
        x = layers.mlp("q", x, self.config.net_arch, "relu")
        values = layers.dense("q.out", x, int(np.prod(self.shape)))
        return layers.ops.reshape(values, (-1, *self.shape))

    def loss(self, layers: Layers, batch: dict[str, Any]) -> tuple[Any, list[Any]]:
        ops = layers.ops
        taken = ops.one_hot(batch["action"], self.shape[-1])
        value = ops.sum(self.forward(layers, batch["inputs"]) * taken, axis=-1)
        td_error = ops.mean(batch["is_transition"] * ops.square(value - batch["target"]))
        return td_error, [td_error]


class QPolicy:
    def __init__(self, q: QFunction, weights: Arrays) -> None:
        self.q, self.forward = q, q.network.bind(weights)

    def initial_state(self, batch: int) -> Arrays:
        return {}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[np.ndarray, Arrays]:
        logits = self.forward(self.q.features.inputs(observation)) / self.q.config.temperature
        allowed = allowed_options(self.q.spaces, observation)
        return choose(logits, allowed, None if deterministic else rng), state

    def best_values(self, observation: Arrays) -> np.ndarray:
        """`[row, part]`: the highest Q-value among the options that the action mask allows."""
        values = self.forward(self.q.features.inputs(observation))
        allowed = allowed_options(self.q.spaces, observation)
        return np.where(allowed, values, values.min(axis=-1, keepdims=True)).max(axis=-1)

    def graph(self, deterministic: bool) -> Any:
        return trace_policy(self, self.q.spaces, deterministic)


class QTrainer:
    def __init__(self, q: QFunction, experience: Experience, seed: int) -> None:
        self.q, self.config, self.experience, self.seed = q, q.config, experience, seed
        weights = q.network.initial_weights(seed)
        self.optimizer = q.network.optimizer("q", weights, q.loss, ["td_error"], max_norm=10)
        # Under this name, its rows are stored once each, and put back when the run resumes.
        self.replay = Replay(row_layout(q.spaces), q.config.buffer_size)

    def advance(self, pause: Pause) -> dict[str, float] | None:
        config, policy = self.config, self.policy()
        segment = self.experience.collect(policy, config.n_steps, pause)
        if segment is None:  # paused, so nothing may change: the next call carries on
            return None
        self.replay.add_segment(segment)
        batch = self.sample(config.gradient_steps * config.batch_size, target=policy)
        return self.optimizer.update(batch, config.learning_rate, config.gradient_steps)

    def sample(self, size: int, target: QPolicy) -> dict[str, Any]:
        """Pairs of consecutive rows. The second holds the action, and what came of it."""
        rng = generator(self.seed, "sample", self.experience.step)
        pairs = self.replay.sample(rng, size, length=2)
        before, after = ({name: rows[time] for name, rows in pairs.items()} for time in (0, 1))
        discount = self.config.gamma * ~after["terminated"]
        returns = after["reward"][:, None] + discount[:, None] * target.best_values(after)
        return {
            "inputs": self.q.features.inputs(before),
            "action": after["action"],
            "target": returns.astype(np.float32),
            "is_transition": (~after["first"][:, None]).astype(np.float32),
        }

    def policy(self) -> QPolicy:
        return QPolicy(self.q, self.weights())

    def weights(self) -> Arrays:
        return self.optimizer.weights()

    def state(self) -> State:
        return {"optimizer": self.optimizer.state(), "replay": self.replay.state()}

    def load(self, weights: Arrays, state: State | None) -> None:
        self.optimizer.load(weights, state["optimizer"] if state else None)
        if state:  # a warm start has none
            self.replay.load(state["replay"])

    def prefill(self, episode: Arrays) -> None:
        self.replay.add_episode(episode_rows(self.q.spaces, episode))
