"""PPO's loop: collect a segment, judge it with the critic, update."""

import keras
import numpy as np

from rollyard.agents.adam import Moments, initial_moments
from rollyard.agents.normalizer import Normalizer
from rollyard.agents.ppo.advantages import advantages, running_returns
from rollyard.agents.ppo.config import PPOConfig
from rollyard.agents.ppo.learning import TERMS, Batch, Learner
from rollyard.agents.ppo.networks import network_for
from rollyard.agents.ppo.policy import Inputs, PPOPolicy
from rollyard.agents.sampling import allowed_options
from rollyard.core.errors import NonFiniteError
from rollyard.core.protocols import Array, Arrays, Experience, Pause, Segment, State
from rollyard.core.seeds import generator
from rollyard.envs.spaces import Spaces

_IMAGES_AT_ONCE = 256  # bounds the memory that assessing a segment takes


class PPOTrainer:
    def __init__(
        self, config: PPOConfig, spaces: Spaces, experience: Experience, seed: int, steps: int
    ) -> None:
        self._config = config
        self._experience = experience
        self._seed = seed
        self._steps = steps
        self._inputs = Inputs(config, spaces)
        self._network = network_for(self._inputs.architecture)
        self._learner = Learner(config, self._network)

        self._parameters = self._network.initial_parameters(seed, config.log_std_init)
        self._moments = initial_moments(self._parameters.size)
        self._observations = Normalizer.blank(self._inputs.features.size)
        self._returns = Normalizer.blank(1)
        self._running_return = np.zeros(1)
        self._updates = 0
        self._warm = False

    def advance(self, pause: Pause) -> dict[str, float] | None:
        segment = self._experience.collect(self.policy(), self._config.n_steps, pause)
        if segment is None:
            return None
        observation = _rows(segment["observation"])
        batch = self._batch(observation, segment)
        metrics = self._update(batch)
        # Only now, so that learning saw the very inputs that acting did.
        self._observe(observation)
        return metrics

    def policy(self) -> PPOPolicy:
        return PPOPolicy(self._inputs, self.weights())

    def weights(self) -> Arrays:
        return {
            **self._network.unflatten(self._parameters),
            **self._observations.weights("observation"),
            **self._returns.weights("return"),
        }

    def state(self) -> State:
        return {
            "moments": self._moments._asdict(),
            "running_return": self._running_return,
            "updates": self._updates,
        }

    def load(self, weights: Arrays, state: State | None) -> None:
        self._parameters = self._network.flatten(weights)
        self._observations = Normalizer.from_weights(weights, "observation")
        self._returns = Normalizer.from_weights(weights, "return")
        self._warm = True
        if state is not None:
            self._moments = Moments(**state["moments"])
            self._running_return = state["running_return"]
            self._updates = state["updates"]

    def prefill(self, episode: Arrays) -> None:
        if not self._warm:  # a random policy's states would shift what trained weights expect
            self._observe(episode)

    def _observe(self, observation: Arrays) -> None:
        if self._config.normalize_observations and self._inputs.features.size:
            vector = self._inputs.features.vector(observation)
            self._observations = self._observations.including(vector)

    def _batch(self, observation: Arrays, segment: Segment) -> Batch:
        action = segment["action"].reshape(-1, segment["action"].shape[-1])
        batch: Batch = {"inputs": self._inputs(observation, self._observations), "action": action}
        architecture = self._network.architecture
        if not architecture.gaussian:
            allowed = allowed_options(self._inputs.spaces, observation)
            batch["allowed"] = np.broadcast_to(allowed, (len(action), *architecture.action))
            batch["action"] = action.astype(np.int32)

        following = self._inputs(_rows(segment["next_observation"]), self._observations)
        log_p, value = self._assess(batch)
        _, next_value = self._assess({**batch, "inputs": following})
        shape = segment["reward"].shape
        advantage = advantages(
            self._scaled_rewards(segment),
            value.reshape(shape),
            next_value.reshape(shape),
            segment["first"],
            segment["terminated"],
            self._config.gamma,
            self._config.gae_lambda,
        )
        return {**batch, "old": np.stack([log_p, value, advantage.ravel()], axis=1)}

    def _assess(self, batch: Batch) -> tuple[Array, Array]:
        rows = len(batch["action"])
        size = _IMAGES_AT_ONCE if self._network.architecture.images else rows
        pieces = [slice(start, start + size) for start in range(0, rows, size)]
        results = [self._learner.assess(self._parameters, _part(batch, piece)) for piece in pieces]
        log_p, _, value = map(np.concatenate, zip(*results, strict=True))
        return log_p, value

    def _scaled_rewards(self, segment: Segment) -> Array:
        reward, gamma = segment["reward"], self._config.gamma
        if not self._config.normalize_rewards:
            return reward.astype(np.float32)
        returns = running_returns(reward, segment["first"], self._running_return, gamma)
        self._running_return = returns[-1]
        self._returns = self._returns.including(returns.reshape(-1, 1))
        return self._returns.scale(reward)

    def _update(self, batch: Batch) -> dict[str, float]:
        step = self._experience.step
        schedule = self._config.schedules(step / self._steps)
        parameters, moments, last, mean = self._learner.update(
            self._parameters,
            self._moments,
            batch,
            self._minibatches(len(batch["action"])),
            {name: np.array(value, np.float32) for name, value in schedule.items()},
        )
        for name, values in [*zip(TERMS, last, strict=True), ("parameters", parameters)]:
            if not np.isfinite(values).all():
                raise NonFiniteError(
                    f"PPO's {name} became non-finite in the update at step {step:,}. Try a lower "
                    "agent.learning_rate, and normalising observations and rewards."
                )
        gradient_steps = int(moments.steps - self._moments.steps)
        self._parameters, self._moments = parameters, moments
        self._updates += 1

        _, value, advantage = batch["old"].T.astype(np.float64)
        return {
            **dict(zip(TERMS, mean.tolist(), strict=True)),
            "explained_variance": float(
                1 - advantage.var() / max((value + advantage).var(), 1e-12)
            ),
            "gradient_steps": gradient_steps,
            **schedule,
        }

    def _minibatches(self, rows: int) -> Array:
        """`[gradient step, batch_size]`: each epoch takes the rows in a new order."""
        size, rng = self._config.batch_size, generator(self._seed, "shuffle", self._updates)
        epochs = [rng.permutation(rows)[: rows - rows % size] for _ in range(self._config.n_epochs)]
        return np.array(epochs, np.int32).reshape(-1, size)


def _rows(arrays: Arrays) -> Arrays:
    """`[time, env, ...]` to `[row, ...]`."""
    return {name: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for name, x in arrays.items()}


def _part(batch: Batch, rows: slice) -> Batch:
    part: Batch = keras.tree.map_structure(lambda array: array[rows], batch)
    return part
