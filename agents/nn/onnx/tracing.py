"""Traces one step of a policy on symbols, and returns it as an ONNX model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from rollyard.agents.nn.layers import Tensor
from rollyard.agents.nn.onnx.contract import ACTION, DRAW, NEXT_STATE, STATE
from rollyard.agents.nn.onnx.symbols import GraphBuilder, Symbol, tensor_type
from rollyard.core.protocols import Arrays
from rollyard.envs.spaces import Spaces

OPSET = 17
_IR_VERSION = 8  # as old as the opset, so that old runtimes open the model


class Trace:
    """A graph in the making. Give its `observation`, `state` and `rng` to a policy's `act`."""

    def __init__(self, spaces: Spaces, initial_state: Arrays) -> None:
        self._spaces, self._builder = spaces, GraphBuilder()
        self._inputs: list[onnx.ValueInfoProto] = []
        self.observation: dict[str, Tensor] = {
            leaf.name: self.input(leaf.name, leaf.shape, leaf.dtype) for leaf in spaces.leaves
        }
        self.state: dict[str, Tensor] = {
            key: self.input(STATE + key, x.shape[1:], x.dtype) for key, x in initial_state.items()
        }
        self.rng: Any = _Generator(self._builder, spaces.leaves[0].name)

    def input(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> Symbol:
        symbol = Symbol(self._builder, name, (1, *shape), dtype)
        self._inputs.append(_declared(name, symbol))
        return symbol

    def model(self, chosen: Tensor, state: dict[str, Tensor]) -> onnx.ModelProto:
        """Finish the graph with the action and the state that the policy's `act` returned."""
        outputs: dict[str, Tensor] = {ACTION: self._spaces.actions.to_env(chosen)}
        return self._model(outputs | {NEXT_STATE + key: x for key, x in state.items()})

    def around(self, model: onnx.ModelProto, inputs: dict[str, Tensor]) -> onnx.ModelProto:
        """Finish the graph with an existing model, whose output is the environment's action."""
        inner, space = onnx.compose.add_prefix(model, "inner/").graph, self._spaces.action
        for name, symbol in inputs.items():
            self._builder.write("Identity", symbol, name=f"inner/{name}")
        fed = {f"inner/{name}" for name in inputs}
        self._builder.constants += [x for x in inner.initializer if x.name not in fed]
        self._builder.nodes += inner.node
        shape, dtype = (1, *(space.shape or ())), np.dtype(space.dtype)
        return self._model({ACTION: Symbol(self._builder, inner.output[0].name, shape, dtype)})

    def _model(self, outputs: dict[str, Symbol]) -> onnx.ModelProto:
        needed = {self._builder.write("Identity", x, name=name) for name, x in outputs.items()}
        nodes = []
        for node in reversed(self._builder.nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        graph = helper.make_graph(
            nodes[::-1],
            "policy",
            self._inputs,
            list(map(_declared, outputs, outputs.values())),
            [constant for constant in self._builder.constants if constant.name in needed],
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


class _Generator:
    """The part of `np.random.Generator` that policies use, as random nodes of the graph."""

    def __init__(self, builder: GraphBuilder, batch: str) -> None:
        self._builder, self._batch = builder, batch

    def standard_normal(self, size: Sequence[int], dtype: DTypeLike = np.float64) -> Symbol:
        return self._named("normal", self._drawn("RandomNormalLike", size, dtype))

    def random(self, size: Sequence[int]) -> Symbol:
        return self._named("uniform", self._drawn("RandomUniformLike", size, np.float64))

    def gumbel(self, size: Sequence[int]) -> Symbol:
        # Never 0, whose minus infinity would tie with the options that a mask forbids.
        uniform = self._drawn("RandomUniformLike", size, np.float64, low=1e-30)
        return self._named("gumbel", -np.log(-np.log(uniform)))

    def _drawn(self, op: str, size: Sequence[int], dtype: DTypeLike, **attributes: Any) -> Symbol:
        write = self._builder.write
        shape = write("Concat", write("Shape", self._batch, end=1), size[1:], axis=0)
        name = write(op, write("ConstantOfShape", shape), dtype=tensor_type(dtype), **attributes)
        return Symbol(self._builder, name, size, dtype)

    def _named(self, distribution: str, x: Tensor) -> Symbol:
        name = f"{DRAW}{distribution}.{len(self._builder.nodes)}"
        self._builder.write("Identity", x, name=name)
        return Symbol(self._builder, name, x.shape, x.dtype)


def _declared(name: str, x: Symbol) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, tensor_type(x.dtype), ["batch", *x.shape[1:]])
