"""Traces one step of a policy on symbols, and returns it as an ONNX model.

A `Symbol` records ONNX nodes as NumPy computes with it. It is traced as a batch of one, on which
NumPy itself decides each result's shape and type; in the graph, the first axis has any length. An
operation that is not listed here raises TypeError.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from rollyard.agents.nn.layers import Tensor, conv_output_shape
from rollyard.agents.nn.onnx.contract import ACTION, DRAW, NEXT_STATE, STATE
from rollyard.agents.nn.onnx.subgraphs import inputs_of, rename
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.spaces import Spaces

OPSET = 17
IR_VERSION = 8  # as old as the opset, so that old runtimes open the model


class GraphBuilder:
    """Collects a graph's nodes and constants."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def write(self, op: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Add a node, and return its result's name. An input is a symbol, a name or a constant."""
        given = [self._name_of(x) for x in inputs]
        name = name or f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, given, [name], **attributes))
        return name

    def include(self, model: onnx.ModelProto, inputs: dict[str, Any]) -> dict[str, str]:
        """Add a whole model that reads these inputs. Returns the names of its outputs here."""
        inner, prefix = copy.deepcopy(model.graph), f"inner_{len(self.nodes)}/"
        rename(inner, lambda name: name if name.startswith(DRAW) else prefix + name)
        fed = {self.write("Identity", x, name=prefix + name) for name, x in inputs.items()}
        self.constants += [x for x in inner.initializer if x.name not in fed]
        self.nodes += inner.node
        return {port.name: prefix + port.name for port in model.graph.output}

    def _name_of(self, x: Any) -> str:
        if isinstance(x, Symbol | str):
            return x if isinstance(x, str) else x.name
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(x), name))
        return name


class Symbol(NDArrayOperatorsMixin):
    """A tensor of the graph, which stands in for a NumPy array `[batch, ...]`."""

    def __init__(
        self, builder: GraphBuilder, name: str, shape: Sequence[int], dtype: DTypeLike
    ) -> None:
        if tuple(shape[:1]) != (1,):
            raise TypeError(f"{name} has lost its batch axis: its shape is {shape}.")
        self.builder, self.name = builder, name
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)

    @property
    def example(self) -> Array:
        return np.ones(self.shape, self.dtype)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> "Symbol":
        if self.dtype == dtype:
            return self
        return self._result(np.ones(self.shape, dtype), "Cast", self, to=tensor_type(dtype))

    def reshape(self, *shape: Any) -> "Symbol":
        like = self.example.reshape(*shape)
        if like.shape == self.shape:
            return self
        return self._result(like, "Reshape", self, [0, *like.shape[1:]])  # 0 keeps the length

    def transpose(self, axes: Sequence[int]) -> "Symbol":
        return self._result(self.example.transpose(axes), "Transpose", self, perm=axes)

    def take(self, indices: Array, axis: int) -> "Symbol":
        return self._result(self.example.take(indices, axis), "Gather", self, indices, axis=axis)

    def argmax(self, axis: int) -> "Symbol":
        return self._result(self.example.argmax(axis), "ArgMax", self, axis=axis, keepdims=0)

    def clip(self, low: float, high: float) -> Any:
        return np.minimum(np.maximum(self, low), high)

    def dot(self, matrix: Array) -> Any:
        return self @ matrix

    def softplus(self) -> "Symbol":
        return self._result(self.example, "Softplus", self)

    def rows_of(self, table: Array) -> "Symbol":
        """Return `table[self]`. NumPy offers no way to intercept that indexing."""
        return self._result(table[np.zeros(self.shape, int)], "Gather", table, self)

    def conv(self, kernel: Array, stride: int, padding: str) -> "Symbol":
        """Convolve as `keras.ops.conv` does."""
        _, height, width, channels = conv_output_shape(self.shape, kernel.shape, stride, padding)
        return self._result(
            np.ones((1, channels, height, width), self.dtype),
            "Conv",
            self.transpose((0, 3, 1, 2)),
            kernel.transpose(3, 2, 0, 1),
            strides=[stride, stride],
            auto_pad="SAME_UPPER" if padding == "same" else "VALID",
        ).transpose((0, 2, 3, 1))

    def through(self, model: onnx.ModelProto, inputs: dict[str, Any], size: int) -> "Symbol":
        """Apply a model whose one output is `[batch, size]`, of float32."""
        [name] = self.builder.include(model, inputs).values()
        return Symbol(self.builder, name, (1, size), np.float32)

    def __iadd__(self, other: Any) -> Any:
        return self + other

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> "Symbol":
        """Indexing can only add and drop axes of length one."""
        places = np.arange(self.example.size)
        picked = places.reshape(self.shape)[index]
        if not np.array_equal(picked.ravel(), places):
            raise TypeError(f"The index {index} cannot be traced. Use take or split.")
        return self.reshape(picked.shape)

    def __bool__(self) -> NoReturn:
        raise TypeError("A graph cannot branch on a value.")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A symbol has no value.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc not in _OPERATORS | _COMPOSITES:
            return NotImplemented
        if ufunc in _COMPOSITES:
            return _COMPOSITES[ufunc](*operands)
        examples = [_example(x) for x in operands]
        with np.errstate(all="ignore"):
            like = ufunc(*examples)
        common = np.result_type(*examples, like)  # ONNX promotes no types
        return self._result(like, _OPERATORS[ufunc], *(_cast(x, common) for x in operands))

    def __array_function__(self, function: Any, _types: Any, given: Any, options: Any) -> Any:
        if function not in _FUNCTIONS:
            return NotImplemented
        return _FUNCTIONS[function](self, *given, **options)

    def _where(self, condition: Any, yes: Any, no: Any) -> "Symbol":
        like = np.where(*map(_example, (condition, yes, no)))
        return self._result(like, "Where", condition, _cast(yes, like.dtype), _cast(no, like.dtype))

    def _concatenate(self, parts: Sequence[Any], axis: int) -> "Symbol":
        like = np.concatenate([_example(part) for part in parts], axis)
        filled = [_cast(part, like.dtype) for part in parts if part.shape[axis]]
        return self._result(like, "Concat", *filled, axis=axis)

    def _split(self, _self: "Symbol", count: int, axis: int) -> list["Symbol"]:
        like = np.split(self.example, count, axis)[0]
        edges = itertools.pairwise(like.shape[axis] * np.arange(count + 1))
        return [self._result(like, "Slice", self, [start], [end], [axis]) for start, end in edges]

    def _result(self, like: Array, op: str, *inputs: Any, **attributes: Any) -> "Symbol":
        name = self.builder.write(op, *inputs, **attributes)
        return Symbol(self.builder, name, like.shape, like.dtype)


def tensor_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _example(x: Any) -> Any:
    return x.example if isinstance(x, Symbol) else x


def _cast(x: Any, dtype: DTypeLike) -> Any:
    return x.astype(dtype) if isinstance(x, Symbol) else np.asarray(x, dtype)


_OPERATORS: dict[np.ufunc, str] = {
    np.absolute: "Abs",
    np.add: "Add",
    np.divide: "Div",
    np.equal: "Equal",
    np.exp: "Exp",
    np.greater: "Greater",
    np.less: "Less",
    np.log: "Log",
    np.logical_and: "And",
    np.logical_or: "Or",
    np.matmul: "MatMul",
    np.maximum: "Max",
    np.minimum: "Min",
    np.multiply: "Mul",
    np.negative: "Neg",
    np.remainder: "Mod",
    np.rint: "Round",
    np.sign: "Sign",
    np.subtract: "Sub",
    np.tanh: "Tanh",
}
_COMPOSITES: dict[np.ufunc, Callable[..., Any]] = {
    np.expm1: lambda x: np.exp(x) - 1,
    np.log1p: lambda x: np.log(x + 1),
    np.logaddexp: lambda x, y: (x - y).softplus() + y,
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.concatenate: Symbol._concatenate,
    np.reshape: lambda _, x, shape: x.reshape(shape),
    np.split: Symbol._split,
    np.where: Symbol._where,
}


class Trace:
    """A graph in the making. Give its `observation`, `state` and `rng` to a policy's `act`."""

    def __init__(self, spaces: Spaces, initial_state: Arrays) -> None:
        self._spaces, self.builder = spaces, GraphBuilder()
        self._inputs: list[onnx.ValueInfoProto] = []
        self.observation: dict[str, Tensor] = {
            leaf.name: self.input(leaf.name, leaf.shape, leaf.dtype) for leaf in spaces.leaves
        }
        self.state: dict[str, Tensor] = {
            key: self.input(STATE + key, x.shape[1:], x.dtype) for key, x in initial_state.items()
        }
        self.rng: Any = _Generator(self.builder, spaces.leaves[0].name)

    @classmethod
    def without_inputs(cls, spaces: Spaces) -> "Trace":
        trace = cls(spaces, {})
        trace._inputs.clear()
        return trace

    def input(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> Symbol:
        symbol = Symbol(self.builder, name, (1, *shape), dtype)
        self._inputs.append(_declared(name, symbol))
        return symbol

    def model(self, chosen: Tensor, state: dict[str, Tensor]) -> onnx.ModelProto:
        """Finish the graph with the action and the state that the policy's `act` returned."""
        outputs: dict[str, Tensor] = self._spaces.split_actions(self._spaces.actions.to_env(chosen))
        return self.model_of(outputs | {NEXT_STATE + key: x for key, x in state.items()})

    def around(self, model: onnx.ModelProto, inputs: dict[str, Tensor]) -> onnx.ModelProto:
        """Finish the graph with an existing model, whose output is the environment's action."""
        [name, *_], space = self.builder.include(model, inputs).values(), self._spaces.action
        shape, dtype = (1, *(space.shape or ())), np.dtype(space.dtype)
        return self.model_of({ACTION: Symbol(self.builder, name, shape, dtype)})

    def model_of(self, outputs: dict[str, Symbol]) -> onnx.ModelProto:
        """Finish the graph with these outputs."""
        needed = {self.builder.write("Identity", x, name=name) for name, x in outputs.items()}
        nodes = []
        for node in reversed(self.builder.nodes):
            if needed.intersection(node.output):
                needed.update(inputs_of(node))
                nodes.append(node)
        graph = helper.make_graph(
            nodes[::-1],
            "policy",
            self._inputs,
            list(map(_declared, outputs, outputs.values())),
            [constant for constant in self.builder.constants if constant.name in needed],
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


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
