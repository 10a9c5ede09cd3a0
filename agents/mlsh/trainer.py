"""MLSH's loop. Each group takes a task, warms up a new master, and then trains both levels."""

from dataclasses import replace

import numpy as np

from rollyard.agents.mlsh.learners import MasterLearner, SubpolicyLearner
from rollyard.agents.mlsh.networks import MLSHNetworks
from rollyard.agents.mlsh.policy import SUBPOLICIES, MLSHPolicy
from rollyard.agents.nn.normalization import RunningNormalization
from rollyard.agents.nn.optimizers import Moments
from rollyard.core.errors import NonFiniteError
from rollyard.core.protocols import Array, Arrays, Experience, Pause, Segment, State
from rollyard.core.seeds import derive, generator
from rollyard.envs.observations import as_rows


class MLSHTrainer:
    def __init__(self, networks: MLSHNetworks, experience: Experience, seed: int) -> None:
        self._networks, self._config = networks, networks.config
        self._experience, self._communicator = experience, experience.communicator
        self._seed = seed
        self._count = networks.config.groups(experience.count)
        own = np.array(self._communicator.share(experience.count))
        self._groups = own * self._count // experience.count  # of this rank's environments

        self._masters = MasterLearner(networks, self._count, self._groups, self._communicator)
        self._subpolicies = SubpolicyLearner(networks, self._communicator)
        for index in range(networks.config.num_subs):
            self._subpolicies.reset(index, generator(seed, "subpolicy", index))
        gamma = networks.config.gamma if networks.spaces.wants_normalized_rewards else None
        self._normalization = RunningNormalization(networks.features, experience, gamma)
        self._iteration = 0
        self._replace_masters()

    def advance(self, pause: Pause) -> dict[str, float] | None:
        config, groups = self._config, self._groups
        cycle, age = self._schedule()
        is_joint = age >= config.warmup_time
        self._experience.assign([self._task(group, cycle[group]) for group in groups])
        acting = replace(
            self.policy().hierarchy.with_masters(self._masters.ensemble(), groups, self._iteration),
            greedy=is_joint[groups] & (not config.sample_master),
            override=config.random_override,
        )
        if not (segment := self._experience.collect(acting, config.num_rollouts, pause)):
            return None

        segment["reward"] = self._rewards(segment)
        rng = generator(self._seed, "shuffle", self._iteration, *self._communicator.stream)
        try:
            metrics = self._masters.learn(segment, acting.inputs, rng)
            if is_joint.any():
                metrics |= self._subpolicies.learn(segment, acting.inputs, is_joint[groups], rng)
        except NonFiniteError as error:
            raise NonFiniteError(
                f"{error} in the update at step {self._experience.step:,}. Scale the rewards down, "
                "or lower agent.learning_rate and agent.master_learning_rate."
            ) from None
        if (is_warm := age == config.warmup_time - 1).any():
            metrics["favourite_share"] = self._favourite_share(segment["notes"], is_warm)
        # The statistics change only now, so that learning saw the same inputs as acting.
        self._normalization.observe(as_rows(segment["observation"]))
        self._iteration += 1
        self._replace_masters()
        metrics |= self._normalization.outliers.metrics()
        return metrics | {"joint_groups": int(is_joint.sum())}

    def policy(self) -> MLSHPolicy:
        return MLSHPolicy(self._networks, self.weights())

    def weights(self) -> Arrays:
        layout = self._networks.subpolicy.layout
        shared = layout.unflatten(self._subpolicies.parameters, SUBPOLICIES)
        contiguous = {name: np.ascontiguousarray(array) for name, array in shared.items()}
        return contiguous | self._normalization.weights()

    def state(self) -> State:
        return {
            "iteration": self._iteration,
            "masters": self._masters.parameters,
            "master_moments": self._masters.moments._asdict(),
            "subpolicy_moments": self._subpolicies.moments._asdict(),
            **self._normalization.state(),
        }

    def load(self, weights: Arrays, state: State | None) -> None:
        self._subpolicies.parameters = self._networks.subpolicy.layout.flatten(weights, SUBPOLICIES)
        self._normalization.load(weights, state)
        if state is not None:
            self._iteration = state["iteration"]
            self._masters.parameters = state["masters"]
            self._masters.moments = Moments(**state["master_moments"])
            self._subpolicies.moments = Moments(**state["subpolicy_moments"])

    def prefill(self, episode: Arrays) -> None:
        self._normalization.prefill(episode)

    def _rewards(self, segment: Segment) -> Array:
        """Return the rewards to learn from: scaled, or else with outliers clipped."""
        if self._normalization.rewards:
            return self._normalization.rewards.scaled(segment)
        outliers, reward = self._normalization.outliers, segment["reward"]
        outliers.observe_rewards(np.concatenate(self._communicator.gather(reward), axis=1))
        return outliers.limited(reward)

    def _schedule(self) -> tuple[Array, Array]:
        """Return for each group how many tasks it has finished, and its iterations on this one.

        A staggered group starts below zero, with a longer first warm-up.
        """
        period = self._config.warmup_time + self._config.train_time
        delay = np.arange(self._count) * period // self._count * self._config.stagger
        cycle = np.maximum(self._iteration - delay, 0) // period
        return cycle, self._iteration - delay - cycle * period

    def _task(self, group: int, cycle: int) -> int:
        return derive(self._seed, "task", group, cycle) % (self._networks.spaces.tasks or 1)

    def _replace_masters(self) -> None:
        for group, (cycle, age) in enumerate(zip(*self._schedule(), strict=True)):
            if self._iteration == 0 or (cycle and not age):
                self._masters.reset(group, generator(self._seed, "master", group, cycle))

    def _favourite_share(self, notes: Arrays, among: Array) -> float:
        """Return the share of a group's steps that its most used sub-policy took, on average."""
        steps = np.zeros((self._count, self._config.num_subs))
        np.add.at(steps, (self._groups, notes["subpolicy"]), 1)
        steps = self._communicator.sum(steps)[among]
        return float(np.mean(steps.max(axis=1) / steps.sum(axis=1)))
