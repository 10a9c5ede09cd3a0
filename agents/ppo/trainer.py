"""PPO's loop: collect a segment, estimate its advantages, and update the actor and the critic."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from rollyard.agents.nn.normalization import RunningNormalization
from rollyard.agents.nn.parallel_sgd import ParallelSGD
from rollyard.agents.nn.policy_gradient import advantages, standardized
from rollyard.agents.nn.sampling import action_batch
from rollyard.agents.nn.sgd import Batch, Minibatches
from rollyard.agents.nn.user_encoder import UserEncoder
from rollyard.agents.ppo import imitation, memory
from rollyard.agents.ppo.config import PPOConfig
from rollyard.agents.ppo.learner import learner_for
from rollyard.agents.ppo.networks import PPONetworks
from rollyard.agents.ppo.policy import PPOPolicy, policy_of
from rollyard.agents.replay.demonstrations import Demonstrations
from rollyard.core.errors import NonFiniteError
from rollyard.core.protocols import Array, Arrays, Experience, Pause, Segment, State
from rollyard.core.seeds import generator
from rollyard.envs.observations import as_rows
from rollyard.envs.spaces import Spaces


class PPOTrainer:
    keeps_demonstrations = False

    def __init__(
        self,
        config: PPOConfig,
        spaces: Spaces,
        experience: Experience,
        seed: int,
        steps: int,
        state_size: int = 0,
        most_rows: int | None = None,
    ) -> None:
        """The last two are for several agents, whose segments have up to `most_rows` steps."""
        self._config, self._seed, self._steps = config, seed, steps
        self._experience, self._communicator = experience, experience.communicator
        self._encoder = UserEncoder.built(config.encoder, spaces)
        self._networks = networks = PPONetworks(config, spaces, self._encoder, state_size)
        self._most_rows = most_rows
        self._normalization = RunningNormalization(networks.features, experience, config.gamma)
        self._scales_rewards = config.normalization(spaces).rewards
        self._updates = 0
        self._demonstrations = Demonstrations(spaces)

        weights = networks.initial_weights(seed, config.log_std_init)
        self._learner = learner_for(config, networks.model)
        self._optimizers = self._learner.optimizers(weights)
        optimizers = list(self._optimizers.values())
        self._sgd = ParallelSGD(optimizers, self._communicator, config.batch_size)
        self._thread = ThreadPoolExecutor(1, "estimates")

    def advance(self, pause: Pause) -> dict[str, float] | None:
        segment = self._experience.collect(self.explorer(), self._config.n_steps, pause)
        if segment is None:
            return None
        networks, statistics = self._networks, self._normalization.statistics()
        observation, action = as_rows(segment["observation"]), np.concatenate(segment["action"])
        inputs = networks.inputs(observation, statistics)
        if self._config.memory:
            inputs |= memory.recorded_inputs(segment)
        batch = {"inputs": inputs, **action_batch(networks.spaces, observation, action)}
        # The forward passes take one core, and what does not depend on them takes another.
        estimates = self._thread.submit(
            self._learner.estimates,
            [optimizer.parameters for optimizer in self._optimizers.values()],
            batch,
            segment,
            functools.partial(networks.inputs, statistics=statistics),
            self._most_rows,
        )
        reward, rows = self._rewards(segment), self._minibatch_rows(segment["reward"].shape)
        if networks.has_statistics:  # `inputs` are already scaled, as they were for acting
            self._normalization.observe(observation)
        log_p, value, next_value = estimates.result()

        advantage = advantages(
            reward,
            value.reshape(reward.shape),
            next_value.reshape(reward.shape),
            segment["first"],
            segment["terminated"],
            self._config.gamma,
            self._config.gae_lambda,
        ).ravel()
        schedule = self._config.schedules(self._experience.step / self._steps)
        minibatches = self._minibatches(
            for_actor={**batch, "old_log_p": log_p},
            for_critic={"inputs": inputs, "old_value": value, "target": value + advantage},
            advantage=advantage[rows],
            rows=rows,
            schedule=schedule,
        )
        try:
            metrics = self._sgd.update(minibatches) | schedule
        except NonFiniteError as error:
            raise NonFiniteError(
                f"PPO's {error} in the update at step {self._experience.step:,}. Try a lower "
                "agent.learning_rate, and normalising observations and rewards."
            ) from None
        self._updates += 1
        unexplained = advantage.var(dtype=float) / max((value + advantage).var(dtype=float), 1e-12)
        metrics |= self._normalization.outliers.metrics()
        return metrics | {"explained_variance": float(1 - unexplained)}

    def policy(self) -> PPOPolicy:
        return policy_of(self._networks, self.weights())

    def explorer(self) -> PPOPolicy:
        return policy_of(self._networks, self.weights(), is_collecting=True)

    def weights(self) -> Arrays:
        weights = self._encoder.weights() if self._encoder else {}
        for optimizer in self._optimizers.values():
            weights |= optimizer.weights()
        return weights | self._normalization.weights()

    def state(self) -> State:
        return {
            **{name: optimizer.state() for name, optimizer in self._optimizers.items()},
            **self._normalization.state(),
            "updates": self._updates,
        }

    def load(self, weights: Arrays, state: State | None) -> None:
        if self._encoder:
            self._encoder.require_fit(weights)
        for name, optimizer in self._optimizers.items():
            optimizer.load(weights, state and state[name])
        self._normalization.load(weights, state)
        if state is not None:
            self._updates = state["updates"]

    def prefill(self, episode: Arrays) -> None:
        if self._networks.has_statistics:
            self._normalization.prefill(episode)

    def add_demonstration(self, episode: Arrays) -> None:
        self.prefill(episode)
        self._demonstrations.add(episode)

    def imitate(self, on_update: Callable[[], None]) -> None:
        networks, demonstrations = self._networks, self._demonstrations
        self._demonstrations = Demonstrations(networks.spaces)  # which frees their memory
        if updates := self._config.imitate:
            weights = imitation.cloned(
                networks, self.weights(), demonstrations, updates, self._seed, on_update
            )
            self.load(weights, None)

    def _rewards(self, segment: Segment) -> Array:
        if most := self._config.clip_rewards:
            segment = {**segment, "reward": segment["reward"].clip(-most, most)}
        if self._scales_rewards and self._normalization.rewards:
            return self._normalization.rewards.scaled(segment)
        return segment["reward"].astype(np.float32)

    def _minibatches(
        self,
        for_actor: Batch,
        for_critic: Batch,
        advantage: Array,
        rows: Array,
        schedule: dict[str, float],
    ) -> list[Minibatches]:
        """Those of each optimiser. `advantage` and `rows` are `[gradient step, row]`."""
        scalars = {name: np.array(value, np.float32) for name, value in schedule.items()}
        if self._config.normalize_advantage:
            advantage = standardized(advantage, self._communicator)
        data = {
            "actor": Minibatches(for_actor, rows, {"advantage": advantage}, scalars),
            "critic": Minibatches(for_critic, rows, {}, scalars),
            "shared": Minibatches(for_actor | for_critic, rows, {"advantage": advantage}, scalars),
        }
        chosen = [data[name] for name in self._optimizers]
        if most := self._most_rows:
            steps = self._config.n_epochs * max(1, most // self._config.batch_size)
            return [one.padded(most, steps) for one in chosen]
        return chosen

    def _minibatch_rows(self, shape: tuple[int, ...]) -> Array:
        """Return `[gradient step, row]`. Each epoch takes this rank's rows in a new order."""
        size = self._config.batch_size // self._communicator.size
        rng = generator(self._seed, "shuffle", self._updates, *self._communicator.stream)
        rows, length = math.prod(shape), self._config.sequence_length

        def shuffled() -> Array:
            if rows < size:  # of agents that have seldom acted
                return np.resize(np.arange(rows), size)
            if self._config.memory:
                return memory.shuffled_sequences(rng, shape, length)
            return rng.permutation(rows)

        epochs = [shuffled()[: max(rows - rows % size, size)] for _ in range(self._config.n_epochs)]
        return np.array(epochs, np.int32).reshape(-1, size)
