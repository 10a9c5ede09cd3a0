"""A hierarchy as an ONNX graph, which cannot branch: each row looks its networks' weights up."""

import numpy as np
import onnx

from rollyard.agents.mlsh.hierarchy import Hierarchy
from rollyard.agents.mlsh.networks import Network
from rollyard.agents.nn.layers import Tensor
from rollyard.agents.nn.onnx.contract import TASK
from rollyard.agents.nn.onnx.symbols import Symbol
from rollyard.agents.nn.onnx.tracing import Trace
from rollyard.agents.nn.sampling import choose, drawn
from rollyard.core.protocols import Arrays


def graph_of(hierarchy: Hierarchy, deterministic: bool, by_task: bool) -> onnx.ModelProto:
    """With `by_task`, an input says which master directs each row."""
    design, blank = hierarchy.design, hierarchy.initial_state(1)
    kept = ("subpolicy", "age") if hierarchy.forced is None else ()
    trace = Trace(design.spaces, {key: blank[key] for key in kept})
    rng, state = None if deterministic else trace.rng, trace.state
    for_master, for_subpolicy = hierarchy.inputs(trace.observation)

    acting: Tensor = hierarchy.forced
    if hierarchy.forced is None:
        task = trace.input(TASK, (), np.int64) if by_task else hierarchy.groups
        logits = _actor(design.master, _of(task, hierarchy.masters.weights), for_master)
        chosen = choose(logits, np.array(True), rng).astype(np.int32)
        is_due = hierarchy.is_due(state)
        acting = np.where(is_due, chosen, state["subpolicy"])
        state = {"subpolicy": acting, "age": np.where(is_due, 0, state["age"]) + 1}

    weights = _of(acting, hierarchy.subpolicies.weights)
    head = _actor(design.subpolicy, weights, for_subpolicy)
    std = np.exp(weights["log_std"]).reshape(head.shape) if design.subpolicy.gaussian else None
    return trace.model(drawn(design.spaces, trace.observation, head, std, rng), state)


def _of(member: Tensor, stacked: Arrays) -> dict[str, Tensor]:
    is_by_row = isinstance(member, Symbol)
    return {name: member.rows_of(x) if is_by_row else x[member] for name, x in stacked.items()}


def _actor(network: Network, weights: dict[str, Tensor], x: Tensor) -> Tensor:
    return network.run(weights, "actor", x[:, None])[:, 0]
