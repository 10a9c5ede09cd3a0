"""Acting: every few steps a master chooses a sub-policy, and that one chooses the actions."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rollyard.agents.mlsh.networks import Members, MLSHInputs, MLSHNetworks
from rollyard.agents.nn.sampling import drawn
from rollyard.core.protocols import Array, Arrays

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class Hierarchy:
    design: MLSHNetworks
    inputs: MLSHInputs
    subpolicies: Members
    masters: Members
    forced: int | None
    """The sub-policy that acts, whatever the masters say."""
    groups: Array | int = 0
    """Each environment's master."""
    greedy: Array | bool = False
    """Where a master takes its favourite, even if actions are sampled."""
    override: float = 0
    iteration: int = 0
    """A choice does not outlast it, as the master may be another by then."""
    noted: tuple[str, ...] = ("subpolicy", "age", "sampled")

    def initial_state(self, batch: int) -> Arrays:
        """`age` counts the steps that the choice has held, and `sampled` says it was drawn."""
        numbers = {key: np.zeros(batch, np.int32) for key in ("subpolicy", "age", "iteration")}
        return numbers | {"sampled": np.zeros(batch, bool)}

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        for_master, for_subpolicy = self.inputs(observation)
        is_due = self.is_due(state) | (state["iteration"] != self.iteration)
        if is_due.any():
            chosen = self._choose(for_master, rng, deterministic)
            state = {key: np.where(is_due, chosen[key], held) for key, held in state.items()}
        state = state | {"age": state["age"] + 1}

        acting, std = state["subpolicy"], None
        head = self.subpolicies.run("actor", acting, for_subpolicy)
        if self.design.subpolicy.gaussian and not deterministic:
            std = np.exp(self.subpolicies.weights["log_std"][acting, 0])
        chance = None if deterministic else rng
        return drawn(self.design.spaces, observation, head, std, chance), state

    def is_due(self, state: Arrays) -> Array:
        """Where the master's last choice has run out."""
        is_due: Array = state["age"] % self.design.config.macro_duration == 0
        return is_due

    def graph(self, deterministic: bool, by_task: bool = False) -> "ModelProto":
        from rollyard.agents.mlsh.graph import graph_of

        return graph_of(self, deterministic, by_task)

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
            state["subpolicy"][is_overridden] = rng.integers(
                logits.shape[1], size=is_overridden.sum()
            )
            state["sampled"] &= ~is_overridden
        return state
