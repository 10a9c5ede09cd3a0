"""A linear policy that learns by policy gradient, with a least-squares baseline."""

from typing import Any

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from rollyard.extending import (
    AgentConfig,
    Arrays,
    Features,
    InputError,
    allowed_options,
    head_shape,
)

SPREAD = 0.3  # of continuous actions, whose bounds are at -1 and 1


class LinearConfig(AgentConfig):
    n_steps: PositiveInt = 128
    """Steps that each environment takes between updates."""
    learning_rate: PositiveFloat = 1.0
    gamma: float = Field(default=0.98, ge=0, lt=1)

    def trainer(self, spaces: Any, experience: Any, seed: int, steps: int) -> "LinearTrainer":
        return LinearTrainer(self, spaces, experience)

    def policy(self, spaces: Any, weights: Arrays) -> "LinearPolicy":
        return LinearPolicy(spaces, weights["actor"])

    def steps_per_update(self) -> int:
        return self.n_steps

    def check(self, spaces: Any, env_count: int) -> None:
        if Features(spaces).images:
            raise InputError("agent.kind: linear cannot see images. Choose ppo.")


class LinearPolicy:
    def __init__(self, spaces: Any, actor: np.ndarray) -> None:
        self.spaces, self.actor = spaces, actor
        self.features, self.shape = Features(spaces), head_shape(spaces)
        self.is_continuous = len(self.shape) == 1

    def initial_state(self, batch: int) -> Arrays:
        return {}

    def act(self, observation: Arrays, state: Arrays, rng: Any, deterministic: bool) -> Any:
        head = self.head(observation)
        if self.is_continuous:
            return (head if deterministic else rng.normal(head, SPREAD)), state
        return (head if deterministic else rng.gumbel(head)).argmax(axis=-1), state

    def inputs(self, observation: Arrays) -> np.ndarray:
        """`[batch, feature]`, with large values squashed, and a 1 for the bias."""
        vector = np.arcsinh(self.features.vector(observation), dtype=float)
        return np.column_stack([vector, np.ones(len(vector))])

    def head(self, observation: Arrays) -> np.ndarray:
        """Means `[batch, size]`, or logits `[batch, part, option]`."""
        head = (self.inputs(observation) @ self.actor).reshape(-1, *self.shape)
        if self.is_continuous:
            return head
        return np.where(allowed_options(self.spaces, observation), head, -np.inf)

    def direction(self, observation: Arrays, action: np.ndarray) -> np.ndarray:
        """`[batch, output]`: the way to move the head so that each action gets likelier."""
        head = self.head(observation)
        if self.is_continuous:
            return action - head
        odds = np.exp(head - head.max(axis=-1, keepdims=True))
        chosen = action[..., None] == np.arange(self.shape[-1])
        return (chosen - odds / odds.sum(axis=-1, keepdims=True)).reshape(len(head), -1)


class LinearTrainer:
    def __init__(self, config: LinearConfig, spaces: Any, experience: Any) -> None:
        self.config, self.spaces, self.experience = config, spaces, experience
        size = Features(spaces).size + 1
        self.actor = np.zeros((size, np.prod(head_shape(spaces))))
        self.critic = np.zeros(2 * size)
        self.velocity = np.zeros_like(self.actor)

    def advance(self, pause: Any) -> dict[str, float] | None:
        policy = self.policy()
        segment = self.experience.collect(policy, self.config.n_steps, pause)
        if segment is None:  # paused, so nothing may change: the next call carries on
            return None
        seen, then = (
            {name: rows(leaf) for name, leaf in segment[key].items()}
            for key in ("observation", "next_observation")
        )
        inputs = policy.inputs(seen)
        returns = self.returns(segment, with_squares(policy.inputs(then)) @ self.critic)
        self.critic = fit(with_squares(inputs), returns)
        advantage = returns - with_squares(inputs) @ self.critic
        weight = advantage[:, None] / (advantage.std() + 1e-8)
        # A regression in place of the plain gradient, so that the inputs' scales do not matter.
        step = fit(inputs, weight * policy.direction(seen, rows(segment["action"])))
        self.velocity = 0.5 * self.velocity + step  # momentum
        self.actor = self.actor + self.config.learning_rate * self.velocity
        return {"value_error": float(advantage.std())}

    def returns(self, segment: Any, next_value: np.ndarray) -> np.ndarray:
        """Where a time limit or the segment's end cuts an episode, the critic stands in."""
        returns = np.zeros(segment["reward"].shape)
        ahead = next_value.reshape(returns.shape) * ~segment["terminated"]
        for t in reversed(range(len(returns))):
            if t + 1 < len(returns):
                ahead[t] = np.where(segment["first"][t + 1], ahead[t], returns[t + 1])
            returns[t] = segment["reward"][t] + self.config.gamma * ahead[t]
        return rows(returns)

    def policy(self) -> LinearPolicy:
        return LinearPolicy(self.spaces, self.actor)

    def weights(self) -> Arrays:
        return {"actor": self.actor, "critic": self.critic}

    def state(self) -> Arrays:
        return {"velocity": self.velocity}

    def load(self, weights: Arrays, state: Arrays | None) -> None:
        self.actor, self.critic = weights["actor"], weights["critic"]
        if state is not None:  # a warm start has none
            self.velocity = state["velocity"]

    def prefill(self, episode: Arrays) -> None:
        """It learns only from its own play."""


def rows(array: np.ndarray) -> np.ndarray:
    """`[time, env, ...]` to `[row, ...]`."""
    return array.reshape(-1, *array.shape[2:])


def with_squares(inputs: np.ndarray) -> np.ndarray:
    return np.hstack([inputs, inputs**2])


def fit(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(inputs, targets, rcond=1e-6)[0]
