"""Trained sub-policies, with a master for each task that they were adapted to."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from rollyard.agents.mlsh.hierarchy import Hierarchy
from rollyard.agents.mlsh.networks import Members, MLSHInputs, MLSHNetworks
from rollyard.agents.nn.normalization import Statistics
from rollyard.agents.nn.normalizer import Normalizer
from rollyard.core.errors import InputError
from rollyard.core.protocols import Array, Arrays, Experience, Pause
from rollyard.core.seeds import generator

if TYPE_CHECKING:
    from onnx import ModelProto

SUBPOLICIES = "subpolicies."


class MLSHPolicy:
    """It acts with its first task's master. Without any, it chooses sub-policies at random."""

    noted = ("subpolicy",)

    def __init__(self, design: MLSHNetworks, weights: Arrays) -> None:
        self._design, self._weights = design, weights
        self.tasks = sorted({int(key.split(".")[1]) for key in weights if key.startswith("task.")})
        masters = [design.master.flatten(weights, f"task.{task}.") for task in self.tasks]
        masters = masters or [0 * design.master.initial(generator(0))]
        self.hierarchy = Hierarchy(
            design,
            MLSHInputs(design, Statistics.from_weights(design.features, weights)),
            Members(design.subpolicy, design.subpolicy.flatten(weights, SUBPOLICIES)),
            Members(design.master, np.array(masters)),
            design.config.force_subpolicy,
            noted=self.noted,
        )

    def initial_state(self, batch: int) -> Arrays:
        return self.hierarchy.initial_state(batch)

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        return self.hierarchy.act(observation, state, rng, deterministic)

    def graph(self, deterministic: bool) -> "ModelProto":
        """With every task's master. Tasks count from 0, so a task is also its master's place."""
        return self.hierarchy.graph(deterministic, by_task=True)

    def for_task(self, task: int) -> Hierarchy:
        if self.hierarchy.forced is not None:
            return self.hierarchy
        if task not in self.tasks:
            held = ", ".join(map(str, self.tasks))
            raise InputError(f"task: there is a master for the tasks {held}, and none for {task}.")
        return replace(self.hierarchy, groups=self.tasks.index(task))

    def adapt(self, experience: Experience, task: int, seed: int, pause: Pause) -> Iterator[Arrays]:
        """Trains a fresh master, and yields its weights after each iteration."""
        self._design.config.preload()
        from rollyard.agents.mlsh.learners import Masters

        design, groups = self._design, np.zeros(experience.count, int)
        master = Masters(design, 1, groups, experience.communicator)
        master.cohort.restart(0, generator(seed, "master"))
        experience.assign([task] * experience.count)
        for iteration in itertools.count():
            acting = master.directing(self.hierarchy, iteration)
            if not (segment := experience.collect(acting, design.config.num_rollouts, pause)):
                return
            if design.spaces.wants_normalized_rewards:
                returns = Normalizer.from_weights(self._weights, "return")
                segment["reward"] = returns.scale(segment["reward"])
            master.learn(segment, acting, generator(seed, "shuffle", iteration))
            yield design.master.unflatten(master.cohort.parameters[0].copy(), f"task.{task}.")
