"""MLSH's policy: every few steps a master chooses a sub-policy, which chooses the actions."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from rollyard.agents.mlsh.networks import Ensemble, MLSHActorCritic, MLSHInputs, MLSHNetworks
from rollyard.agents.nn.layers import NumPyLayers, Tensor, Tensors
from rollyard.agents.nn.normalization import Normalizer, ObservationStatistics
from rollyard.agents.nn.onnx.contract import TASK
from rollyard.agents.nn.sampling import choose, sample_action
from rollyard.core.errors import InputError
from rollyard.core.protocols import Array, Arrays, Experience, Pause
from rollyard.core.seeds import generator

if TYPE_CHECKING:
    from onnx import ModelProto

SUBPOLICIES = "subpolicies."


@dataclass(frozen=True)
class Hierarchy:
    """Sub-policies with a master for each environment."""

    networks: MLSHNetworks
    inputs: MLSHInputs
    subpolicies: Ensemble
    masters: Ensemble
    forced: int | None
    """If set, the sub-policy that always acts."""
    groups: Array | int = 0
    """The index of each environment's master."""
    greedy: Array | bool = False
    """The environments whose master takes its likeliest choice, even if actions are sampled."""
    override: float = 0
    """The chance that a random sub-policy replaces a master's choice."""
    iteration: int = 0
    """A choice ends with the training iteration, since the master may then be replaced."""
    noted: tuple[str, ...] = ("subpolicy", "age", "sampled")

    def initial_state(self, batch: int) -> Arrays:
        """`age` counts the steps that the choice has held, and `sampled` marks a sampled one."""
        numbers = {key: np.zeros(batch, np.int32) for key in ("subpolicy", "age", "iteration")}
        return numbers | {"sampled": np.zeros(batch, bool)}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        for_master, for_subpolicy = self.inputs(observation)
        is_due = self._is_due(state) | (state["iteration"] != self.iteration)
        if is_due.any():
            chosen = self._choose(for_master, rng, deterministic)
            state = {key: np.where(is_due, chosen[key], held) for key, held in state.items()}
        state = state | {"age": state["age"] + 1}

        acting, std = state["subpolicy"], None
        head = self.subpolicies.run("actor", acting, for_subpolicy)
        if self.networks.subpolicy.gaussian and not deterministic:
            std = np.exp(self.subpolicies.weights["log_std"][acting, 0])
        noise = None if deterministic else rng
        return sample_action(self.networks.spaces, observation, head, std, noise), state

    def with_masters(self, masters: Ensemble, groups: Array, iteration: int) -> "Hierarchy":
        """Return the hierarchy for an iteration of training, which records what masters need."""
        return replace(
            self, masters=masters, groups=groups, iteration=iteration, noted=Hierarchy.noted
        )

    def graph(self, deterministic: bool, by_task: bool = False) -> "ModelProto":
        """Return `act` as an ONNX model. With `by_task`, an input names each row's master.

        A graph cannot branch, so the masters choose at every step, and each row looks up its
        networks' weights.
        """
        from rollyard.agents.nn.onnx.tracing import Trace

        networks, blank = self.networks, self.initial_state(1)
        kept = ("subpolicy", "age") if self.forced is None else ()
        trace = Trace(networks.spaces, {key: blank[key] for key in kept})
        rng, state = None if deterministic else trace.rng, trace.state
        for_master, for_subpolicy = self.inputs(trace.observation)

        acting: Tensor = self.forced
        if self.forced is None:
            task = trace.input(TASK, (), np.int64) if by_task else self.groups
            logits = _actor_by_row(networks.master, self.masters.weights_of(task), for_master)
            chosen = choose(logits, None, rng).astype(np.int32)
            is_due = self._is_due(state)
            acting = np.where(is_due, chosen, state["subpolicy"])
            state = {"subpolicy": acting, "age": np.where(is_due, 0, state["age"]) + 1}

        weights = self.subpolicies.weights_of(acting)
        head, std = _actor_by_row(networks.subpolicy, weights, for_subpolicy), None
        if networks.subpolicy.gaussian:
            std = np.exp(weights["log_std"]).reshape(head.shape)
        return trace.model(sample_action(networks.spaces, trace.observation, head, std, rng), state)

    def _is_due(self, state: Arrays) -> Array:
        """Return where the master's last choice has run out."""
        is_due: Array = state["age"] % self.networks.config.macro_duration == 0
        return is_due

    def _choose(self, inputs: Array, rng: np.random.Generator, deterministic: bool) -> Arrays:
        state = self.initial_state(batch := len(inputs))
        state["iteration"][:] = self.iteration
        if self.forced is not None:
            state["subpolicy"][:] = self.forced
            return state
        logits = self.masters.run("actor", np.broadcast_to(self.groups, batch), inputs)
        state["sampled"][:] = np.logical_not(self.greedy | deterministic)
        noise = rng.gumbel(size=logits.shape) * state["sampled"][:, None]
        state["subpolicy"][:] = (logits + noise).argmax(axis=1)
        if self.override:
            is_overridden = rng.random(batch) < self.override
            drawn = rng.integers(logits.shape[1], size=is_overridden.sum())
            state["subpolicy"][is_overridden] = drawn
            state["sampled"] &= ~is_overridden
        return state


class MLSHPolicy:
    """Trained sub-policies, with a master for each task that they were adapted to.

    It acts with its first task's master. Without any master, it chooses sub-policies at random.
    """

    noted = ("subpolicy",)

    def __init__(self, networks: MLSHNetworks, weights: Arrays) -> None:
        self._networks, self._weights = networks, weights
        self.tasks = sorted({int(key.split(".")[1]) for key in weights if key.startswith("task.")})
        layout = networks.master.layout
        masters = [layout.flatten(weights, f"task.{task}.") for task in self.tasks]
        masters = masters or [np.zeros(layout.size, np.float32)]
        self.hierarchy = Hierarchy(
            networks,
            MLSHInputs(networks, ObservationStatistics.from_weights(networks.features, weights)),
            Ensemble(networks.subpolicy, networks.subpolicy.layout.flatten(weights, SUBPOLICIES)),
            Ensemble(networks.master, np.array(masters)),
            networks.config.force_subpolicy,
            noted=self.noted,
        )

    def initial_state(self, batch: int) -> Arrays:
        return self.hierarchy.initial_state(batch)

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        return self.hierarchy.act(observation, state, rng, deterministic)

    def graph(self, deterministic: bool) -> "ModelProto":
        """Export every task's master. Tasks count from 0, so a task is its master's index."""
        return self.hierarchy.graph(deterministic, by_task=True)

    def for_task(self, task: int) -> Hierarchy:
        if self.hierarchy.forced is not None:
            return self.hierarchy
        if task not in self.tasks:
            held = ", ".join(map(str, self.tasks))
            raise InputError(f"task: there is a master for the tasks {held}, and none for {task}.")
        return replace(self.hierarchy, groups=self.tasks.index(task))

    def adapt(self, experience: Experience, task: int, seed: int, pause: Pause) -> Iterator[Arrays]:
        """Train a fresh master, and yield its weights after each iteration."""
        self._networks.config.preload()
        from rollyard.agents.mlsh.learners import MasterLearner

        networks, groups = self._networks, np.zeros(experience.count, int)
        master = MasterLearner(networks, 1, groups, experience.communicator)
        master.reset(0, generator(seed, "master"))
        experience.assign([task] * experience.count)
        for iteration in itertools.count():
            acting = self.hierarchy.with_masters(master.ensemble(), groups, iteration)
            if not (segment := experience.collect(acting, networks.config.num_rollouts, pause)):
                return
            if networks.spaces.wants_normalized_rewards:
                returns = Normalizer.from_weights(self._weights, "return")
                segment["reward"] = returns.scale(segment["reward"])
            master.learn(segment, acting.inputs, generator(seed, "shuffle", iteration))
            yield networks.master.layout.unflatten(master.parameters[0].copy(), f"task.{task}.")


def _actor_by_row(network: MLSHActorCritic, weights: Tensors, x: Tensor) -> Tensor:
    """Run the actor on `[row, input]`, with weights that may differ from row to row."""
    return network.forward(NumPyLayers(weights), "actor", x[:, None])[:, 0]
