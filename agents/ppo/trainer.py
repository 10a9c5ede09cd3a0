"""PPO's loop: collect a segment, judge it with the critic, update."""

import functools

import keras
import numpy as np

from rollyard.agents.nn import backend
from rollyard.agents.nn.adam import Moments
from rollyard.agents.nn.backend import Tensor
from rollyard.agents.nn.normalization import RewardScale, RunningStatistics
from rollyard.agents.nn.outliers import Outliers
from rollyard.agents.nn.parallel_sgd import parallel_sgd
from rollyard.agents.nn.policy_gradient import advantages, standardized
from rollyard.agents.nn.sampling import as_judged
from rollyard.agents.nn.sgd import SGD, Batch, Minibatches
from rollyard.agents.ppo import losses
from rollyard.agents.ppo.config import PPOConfig
from rollyard.agents.ppo.networks import CriticNetwork, actor_for, initial_parameters
from rollyard.agents.ppo.policy import PPOInputs, PPOPolicy
from rollyard.core.errors import NonFiniteError
from rollyard.core.protocols import Array, Arrays, Experience, Pause, Segment, State
from rollyard.core.seeds import generator
from rollyard.envs.spaces import Spaces

_IMAGES_AT_ONCE = 256  # bounds the memory that assessing a segment takes


class PPOTrainer:
    def __init__(
        self, config: PPOConfig, spaces: Spaces, experience: Experience, seed: int, steps: int
    ) -> None:
        backend.share_cores(2)
        self._config = config
        self._experience = experience
        self._communicator = communicator = experience.communicator
        self._seed = seed
        self._steps = steps
        self._inputs = PPOInputs(config, spaces)
        self._architecture = architecture = self._inputs.architecture
        self._actor, self._critic = actor_for(architecture), CriticNetwork(architecture)

        convolutional = bool(architecture.images)
        descent = functools.partial(SGD, max_norm=config.max_grad_norm, convolutional=convolutional)
        self._actor_descent = descent(
            "actor",
            initial_parameters(self._actor, seed, config.log_std_init),
            functools.partial(losses.actor_loss, self._actor),
            losses.ACTOR_TERMS,
            limit=("approx_kl", 1.5 * config.target_kl) if config.target_kl else None,
        )
        self._critic_descent = descent(
            "critic",
            initial_parameters(self._critic, seed, config.log_std_init),
            functools.partial(losses.critic_loss, config, self._critic),
            losses.CRITIC_TERMS,
        )
        self._assess_rows = backend.compiled(self._opinions, convolutional=convolutional)
        both = [self._actor_descent, self._critic_descent]
        self._descent = parallel_sgd(
            both, communicator, config.batch_size, convolutional=convolutional
        )

        self._outliers = outliers = Outliers(spaces.version)
        self._observations = RunningStatistics(self._inputs.features, outliers)
        self._rewards = RewardScale(
            config.gamma, experience.count, communicator, spaces.version, outliers
        )
        self._scales_rewards = config.normalization(spaces).rewards
        self._updates = 0

    def advance(self, pause: Pause) -> dict[str, float] | None:
        segment = self._experience.collect(self.policy(), self._config.n_steps, pause)
        if segment is None:
            return None
        observation = _rows(segment["observation"])
        batch = self._acted(observation, segment["action"])
        following = self._inputs(_rows(segment["next_observation"]), self._observations.current())
        log_p, value, next_value = self._assess(batch, following)

        shape = segment["reward"].shape
        advantage = advantages(
            self._scaled_rewards(segment),
            value.reshape(shape),
            next_value.reshape(shape),
            segment["first"],
            segment["terminated"],
            self._config.gamma,
            self._config.gae_lambda,
        ).ravel()
        metrics = self._update(
            for_actor={**batch, "old_log_p": log_p},
            for_critic={"inputs": batch["inputs"], "old_value": value, "target": value + advantage},
            advantage=advantage,
        )
        # Only now, so that learning saw the very inputs that acting did.
        if self._inputs.has_statistics:
            self._observations.observe(observation, self._communicator)
        unexplained = advantage.var(dtype=float) / max((value + advantage).var(dtype=float), 1e-12)
        return {**metrics, **self._outliers.metrics(), "explained_variance": float(1 - unexplained)}

    def policy(self) -> PPOPolicy:
        return PPOPolicy(self._inputs, self.weights())

    def weights(self) -> Arrays:
        return {
            **self._actor.unflatten(self._actor_descent.parameters),
            **self._critic.unflatten(self._critic_descent.parameters),
            **self._observations.current().weights(),
            **self._rewards.weights(),
        }

    def state(self) -> State:
        self._observations.current()  # which counts prefill's outliers
        return {
            "actor": self._actor_descent.moments._asdict(),
            "critic": self._critic_descent.moments._asdict(),
            "running_return": self._rewards.running_returns(),
            "outliers": self._outliers.state(),
            "updates": self._updates,
        }

    def load(self, weights: Arrays, state: State | None) -> None:
        self._actor_descent.parameters = self._actor.flatten(weights)
        self._critic_descent.parameters = self._critic.flatten(weights)
        self._observations.load(weights)
        self._rewards.load(weights, None if state is None else state["running_return"])
        if state is not None:
            self._actor_descent.moments = Moments(**state["actor"])
            self._critic_descent.moments = Moments(**state["critic"])
            self._outliers.load(state.get("outliers"))
            self._updates = state["updates"]

    def prefill(self, episode: Arrays) -> None:
        if self._inputs.has_statistics:
            self._observations.prefill(episode)

    def _acted(self, observation: Arrays, action: Array) -> Batch:
        """What the actor was shown and what it did, `[row, ...]`."""
        action = action.reshape(-1, action.shape[-1])
        inputs = self._inputs(observation, self._observations.current())
        return {"inputs": inputs, **as_judged(self._inputs.spaces, observation, action)}

    def _assess(self, batch: Batch, following: Arrays) -> list[Array]:
        rows = len(batch["action"])
        size = _IMAGES_AT_ONCE if self._architecture.images else rows
        parameters = (self._actor_descent.parameters, self._critic_descent.parameters)
        parts = (_part((batch, following), slice(at, at + size)) for at in range(0, rows, size))
        results = [self._assess_rows(*parameters, *part) for part in parts]
        return [np.concatenate(column) for column in zip(*results, strict=True)]

    def _opinions(
        self, actor: Tensor, critic: Tensor, batch: Batch, following: Arrays
    ) -> list[Tensor]:
        """The actions' log-probabilities, and the values before and after them."""
        log_p, _ = self._actor.judge(actor, batch)
        return [log_p, *(self._critic.value(critic, x) for x in (batch["inputs"], following))]

    def _scaled_rewards(self, segment: Segment) -> Array:
        if self._scales_rewards:
            return self._rewards.scaled(segment)
        return segment["reward"].astype(np.float32)

    def _update(self, for_actor: Batch, for_critic: Batch, advantage: Array) -> dict[str, float]:
        step = self._experience.step
        schedule = self._config.schedules(step / self._steps)
        values = {name: np.array(value, np.float32) for name, value in schedule.items()}
        rows = self._minibatches(len(advantage))
        advantage = advantage[rows]
        if self._config.normalize_advantage:
            advantage = standardized(advantage, self._communicator)
        try:
            means = self._descent.update(
                [
                    Minibatches(for_actor, rows, {"advantage": advantage}, values),
                    Minibatches(for_critic, rows, {}, values),
                ]
            )
        except NonFiniteError as error:
            raise NonFiniteError(
                f"PPO's {error} in the update at step {step:,}. Try a lower "
                "agent.learning_rate, and normalising observations and rewards."
            ) from None
        self._updates += 1
        return means | schedule

    def _minibatches(self, rows: int) -> Array:
        """`[gradient step, row]`: each epoch takes this rank's rows in a new order."""
        size = self._config.batch_size // self._communicator.size
        rng = generator(self._seed, "shuffle", self._updates, *self._communicator.stream)
        epochs = [rng.permutation(rows)[: rows - rows % size] for _ in range(self._config.n_epochs)]
        return np.array(epochs, np.int32).reshape(-1, size)


def _rows(arrays: Arrays) -> Arrays:
    """`[time, env, ...]` to `[row, ...]`."""
    return {name: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for name, x in arrays.items()}


def _part(batches: tuple[Batch, ...], rows: slice) -> tuple[Batch, ...]:
    return tuple(keras.tree.map_structure(lambda array: array[rows], batches))
