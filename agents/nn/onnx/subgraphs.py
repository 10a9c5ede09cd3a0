"""Rewrites whole ONNX graphs, so that one can be stored, run, or made part of another."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from rollyard.core.protocols import Arrays


def shape_and_type(port: ValueInfoProto) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Of one row of an input or an output."""
    tensor = port.type.tensor_type
    shape = tuple(axis.dim_value for axis in tensor.shape.dim[1:])
    return shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type)


def inner_graphs(node: NodeProto) -> list[GraphProto]:
    """The bodies of a loop or a branch."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for inner in inner_graphs(node):
            yield from all_nodes(inner)


def inputs_of(node: NodeProto) -> list[str]:
    """The names that the node reads, also from inside its bodies."""
    inside = [name for inner in inner_graphs(node) for x in all_nodes(inner) for name in x.input]
    return [*node.input, *inside]


def rename(graph: GraphProto, new_name: Callable[[str], str]) -> None:
    """Give every tensor a new name, in the order of first use. Nodes and bodies lose theirs."""
    graph.name, graph.doc_string = "graph", ""
    del graph.value_info[:]
    for port in graph.input:
        port.name = new_name(port.name)
    for node in graph.node:
        node.name = ""
        node.input[:] = [name and new_name(name) for name in node.input]
        for inner in inner_graphs(node):
            rename(inner, new_name)
        node.output[:] = [name and new_name(name) for name in node.output]
    for tensor in (*graph.output, *graph.initializer):
        tensor.name = new_name(tensor.name)


def canonicalize(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Make the graph's bytes depend on its structure alone. Tensors get numbers, or `names`."""
    _sort_nodes(graph)
    numbers, found = itertools.count(), dict(names)
    rename(graph, lambda name: found.get(name) or found.setdefault(name, str(next(numbers))))
    for each in (graph, *(inner for node in all_nodes(graph) for inner in inner_graphs(node))):
        each.initializer.sort(key=lambda tensor: tensor.name)
        for port in (*each.input, *each.output):
            for axis in port.type.tensor_type.shape.dim:
                axis.ClearField("dim_param")


def with_constants(model: ModelProto, constants: Arrays) -> ModelProto:
    """Return a copy in which these inputs are constants."""
    model = copy.deepcopy(model)
    inputs = [port for port in model.graph.input if port.name not in constants]
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    used = {name for node in model.graph.node for name in inputs_of(node)}
    model.graph.initializer.extend(
        numpy_helper.from_array(x, name) for name, x in constants.items() if name in used
    )
    return model


def _sort_nodes(graph: GraphProto) -> None:
    """Order the nodes by a depth-first search from the outputs, and drop those not reached."""
    for node in graph.node:
        for inner in inner_graphs(node):
            _give_outputs_identities(inner)
            _sort_nodes(inner)
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    pending = [makers[port.name] for port in graph.output if port.name in makers]
    done: dict[int, NodeProto] = {}
    while pending:
        node = graph.node[pending[-1]]
        needed = (makers[name] for name in inputs_of(node) if name in makers)
        if (first := next((index for index in needed if index not in done), None)) is None:
            done.setdefault(pending.pop(), node)
        else:
            pending.append(first)
    graph.ClearField("node")
    graph.node.extend(done.values())


def _give_outputs_identities(body: GraphProto) -> None:
    """If a tensor is two outputs, tf2onnx copies it for either of them. Copy it for every one."""
    copies = {node.output[0]: node.input[0] for node in body.node if node.op_type == "Identity"}
    for index, port in enumerate(body.output):
        source, port.name = copies.get(port.name, port.name), f"{port.name}/output_{index}"
        body.node.append(helper.make_node("Identity", [source], [port.name]))
