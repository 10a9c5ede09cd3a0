"""MLSH's loop. Each group takes a task and a new master, warms that up, and then learns jointly."""

from dataclasses import replace

import numpy as np

from rollyard.agents.mlsh.learners import Masters, Subpolicies
from rollyard.agents.mlsh.networks import MLSHNetworks
from rollyard.agents.mlsh.policy import SUBPOLICIES, MLSHPolicy
from rollyard.agents.nn.adam import Moments
from rollyard.agents.nn.normalization import RewardScale, RunningStatistics
from rollyard.agents.nn.outliers import Outliers
from rollyard.core.errors import NonFiniteError
from rollyard.core.protocols import Array, Arrays, Experience, Pause, Segment, State
from rollyard.core.seeds import derive, generator


class MLSHTrainer:
    def __init__(self, design: MLSHNetworks, experience: Experience, seed: int) -> None:
        self._design, self._config = design, design.config
        self._experience, self._communicator = experience, experience.communicator
        self._seed = seed
        self._count = design.config.groups(experience.count)
        own = np.array(self._communicator.share(experience.count))
        self._groups = own * self._count // experience.count  # of this rank's environments

        self._masters = Masters(design, self._count, self._groups, self._communicator)
        self._subpolicies = Subpolicies(design, self._communicator)
        for index in range(design.config.num_subs):
            self._subpolicies.cohort.restart(index, generator(seed, "subpolicy", index))
        self._outliers = outliers = Outliers(design.spaces.version)
        self._observations = RunningStatistics(design.features, outliers)
        self._rewards = None
        if design.spaces.wants_normalized_rewards:
            gamma, version = design.config.gamma, design.spaces.version
            self._rewards = RewardScale(
                gamma, experience.count, self._communicator, version, outliers
            )
        self._iteration = 0
        self._replace_masters()

    def advance(self, pause: Pause) -> dict[str, float] | None:
        config, groups = self._config, self._groups
        cycle, age = self._calendar()
        is_joint = age >= config.warmup_time
        self._experience.assign([self._task(group, cycle[group]) for group in groups])
        acting = replace(
            self._masters.directing(self.policy().hierarchy, self._iteration),
            greedy=is_joint[groups] & (not config.sample_master),
            override=config.random_override,
        )
        if not (segment := self._experience.collect(acting, config.num_rollouts, pause)):
            return None

        segment["reward"] = self._learned_rewards(segment)
        rng = generator(self._seed, "shuffle", self._iteration, *self._communicator.stream)
        try:
            metrics = self._masters.learn(segment, acting, rng)
            if is_joint.any():
                metrics |= self._subpolicies.learn(segment, acting, is_joint[groups], rng)
        except NonFiniteError as error:
            raise NonFiniteError(
                f"{error} in the update at step {self._experience.step:,}. Scale the rewards down, "
                "or lower agent.learning_rate and agent.master_learning_rate."
            ) from None
        if (is_warm := age == config.warmup_time - 1).any():
            metrics["favourite_share"] = self._favourite_share(segment["notes"], is_warm)
        # Only now, so that learning saw the very inputs that acting did.
        seen = {name: np.concatenate(leaf) for name, leaf in segment["observation"].items()}
        self._observations.observe(seen, self._communicator)
        self._iteration += 1
        self._replace_masters()
        return metrics | self._outliers.metrics() | {"joint_groups": int(is_joint.sum())}

    def policy(self) -> MLSHPolicy:
        return MLSHPolicy(self._design, self.weights())

    def weights(self) -> Arrays:
        shared = self._design.subpolicy.unflatten(self._subpolicies.cohort.parameters, SUBPOLICIES)
        contiguous = {name: np.ascontiguousarray(array) for name, array in shared.items()}
        scale = self._rewards.weights() if self._rewards else {}
        return contiguous | self._observations.current().weights() | scale

    def state(self) -> State:
        self._observations.current()  # which counts prefill's outliers
        return {
            "iteration": self._iteration,
            "masters": self._masters.cohort.parameters,
            "master_moments": self._masters.cohort.moments._asdict(),
            "subpolicy_moments": self._subpolicies.cohort.moments._asdict(),
            "running_return": self._rewards.running_returns() if self._rewards else None,
            "outliers": self._outliers.state(),
        }

    def load(self, weights: Arrays, state: State | None) -> None:
        self._subpolicies.cohort.parameters = self._design.subpolicy.flatten(weights, SUBPOLICIES)
        self._observations.load(weights)
        if self._rewards:
            self._rewards.load(weights, None if state is None else state["running_return"])
        if state is not None:
            self._outliers.load(state.get("outliers"))
            self._iteration = state["iteration"]
            self._masters.cohort.parameters = state["masters"]
            self._masters.cohort.moments = Moments(**state["master_moments"])
            self._subpolicies.cohort.moments = Moments(**state["subpolicy_moments"])

    def prefill(self, episode: Arrays) -> None:
        self._observations.prefill(episode)

    def _learned_rewards(self, segment: Segment) -> Array:
        if self._rewards:
            return self._rewards.scaled(segment)
        self._outliers.see_rewards(
            np.concatenate(self._communicator.gather(segment["reward"]), axis=1)
        )
        return self._outliers.limited(segment["reward"])

    def _calendar(self) -> tuple[Array, Array]:
        """For each group, the tasks that it has finished, and the iterations spent on this one.

        A staggered group starts below zero, with a longer first warm-up.
        """
        period = self._config.warmup_time + self._config.train_time
        delay = np.arange(self._count) * period // self._count * self._config.stagger
        cycle = np.maximum(self._iteration - delay, 0) // period
        return cycle, self._iteration - delay - cycle * period

    def _task(self, group: int, cycle: int) -> int:
        return derive(self._seed, "task", group, cycle) % (self._design.spaces.tasks or 1)

    def _replace_masters(self) -> None:
        for group, (cycle, age) in enumerate(zip(*self._calendar(), strict=True)):
            if self._iteration == 0 or (cycle and not age):
                self._masters.cohort.restart(group, generator(self._seed, "master", group, cycle))

    def _favourite_share(self, notes: Arrays, among: Array) -> float:
        """Of a group's steps, those that its most used sub-policy took."""
        steps = np.zeros((self._count, self._config.num_subs))
        np.add.at(steps, (self._groups, notes["subpolicy"]), 1)
        steps = self._communicator.sum(steps)[among]
        return float(np.mean(steps.max(axis=1) / steps.sum(axis=1)))
