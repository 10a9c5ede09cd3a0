"""How a policy offers itself as an ONNX graph, and what that graph's tensors are called."""

from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from rollyard.core.protocols import Arrays

if TYPE_CHECKING:
    from onnx import ModelProto

METADATA = "rollyard"
"""The key of `OnnxMetadata` among a model's metadata."""
ACTION = "action"
TASK = "task"
STATE = "state."
NEXT_STATE = "next_state."
FRAMES, HAS_FRAMES, FRAMES_LEFT = "frames.", "has_frames", "repeat.frames_left"
"""States of a model that stacks frames or repeats actions. A leaf's name follows `FRAMES`."""
DRAW = "draw."
"""Within the graph, `draw.DISTRIBUTION.N` holds what `act` would take from its generator."""


@runtime_checkable
class Exportable(Protocol):
    def graph(self, deterministic: bool) -> "ModelProto":
        """One step of acting, for any number of environments.

        It takes each leaf of the observation, `state.KEY` (zeros at an episode's start) and
        perhaps the `task`. It gives `next_state.KEY` and, in the environment's space, the `action`
        or each leaf of it, `action.KEY`.
        """


def per_decision_inputs(given: Arrays, repeats_actions: bool) -> Arrays:
    """Return the inputs with which a model takes an environment's own stacks and action repeat."""
    inputs: Arrays = {}
    for name, stack in given.items():
        earlier = given.get(STATE + FRAMES + name)
        if earlier is not None and stack.ndim == earlier.ndim:
            inputs |= {STATE + FRAMES + name: stack[:, :-1], name: stack[:, -1]}
    if inputs and (flag := STATE + HAS_FRAMES) in given:
        inputs[flag] = np.ones_like(given[flag])
    if repeats_actions and (left := STATE + FRAMES_LEFT) in given:
        inputs[left] = np.zeros_like(given[left])
    return given | inputs
