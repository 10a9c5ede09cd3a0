"""Converts the user's Keras layer to ONNX, and refuses one that would not act or resume exactly.

The conversion needs TensorFlow, so under JAX this module is run as a program.
"""

import functools
import json
import logging
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
from keras import ops

from rollyard.agents.nn.features import Features
from rollyard.agents.nn.keras_encoder import KerasEncoder
from rollyard.agents.nn.layers import Layers, Tensor
from rollyard.agents.nn.onnx.sessions import open_session
from rollyard.agents.nn.onnx.subgraphs import all_nodes, canonicalize, with_constants
from rollyard.agents.nn.onnx.tracing import IR_VERSION, OPSET
from rollyard.core.errors import InputError, RollyardError
from rollyard.core.seeds import generator
from rollyard.envs.portable.builder import find_callable
from rollyard.envs.portable.source_files import sources_of
from rollyard.envs.spaces import Spaces

_TOLERANCE = 1e-3
_REFUSED = 2


def checked_encoder(name: str, spaces: Spaces) -> tuple[bytes, KerasEncoder]:
    """Return the layer's graph, and the layer. A process converts each encoder once."""
    return _checked(name, json.dumps(spaces.describe()), find_callable(name, "agent.encoder"))


@functools.lru_cache(16)
def _checked(name: str, spaces: str, _definition: object) -> tuple[bytes, KerasEncoder]:
    """A notebook may define a name anew, so its definition is part of the cache's key."""
    try:
        encoder = KerasEncoder(name, Features(Spaces.from_description(json.loads(spaces))))
        _check_layers(encoder)
        is_here = keras.backend.backend() == "tensorflow"
        graph = _converted(encoder) if is_here else _converted_in_a_subprocess(name, spaces)
        rebuilt = KerasEncoder(name, encoder.features)
        _compare(graph, rebuilt)
        if not all(map(np.array_equal, encoder.weights().values(), rebuilt.weights().values())):
            raise _refusal(
                name, "draws its first weights without a seed. Use Keras's initializers."
            )
    except RollyardError:
        raise
    except Exception as error:
        own = set(map(str, sources_of([name.partition(":")[0]]).files.values()))
        frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename in own]
        lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
        raise _refusal(name, "failed:\n" + "".join(lines).rstrip()) from None
    return graph, encoder


def _check_layers(encoder: KerasEncoder) -> None:
    name, features = encoder.name, encoder.features
    shape = getattr(encoder.blank_output, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] != 2:
        found = "several tensors" if shape is None else f"the shape {tuple(shape)} for two rows"
        raise _refusal(name, f"must give one tensor [batch, feature], but gives {found}.")
    if constrained := [x.path for x in encoder.variables.values() if x.constraint]:
        raise _refusal(name, f"has a constraint on {constrained[0]}, which would not be applied.")
    for layer in encoder.layer._flatten_layers():
        is_rescaling = isinstance(layer, keras.layers.Rescaling) and np.max(layer.scale) < 0.01
        if is_rescaling and features.images:
            raise _refusal(
                name,
                f"gets images that are already scaled to 0 to 1. Remove its layer {layer.name}.",
            )


def _converted(encoder: KerasEncoder) -> bytes:
    import tensorflow as tf

    rows = {key: (None, *shape) for key, shape in encoder.features.shapes.items()}
    shapes = rows | {key: tuple(x.shape) or (1,) for key, x in encoder.variables.items()}
    specs = [tf.TensorSpec(shape, name=f"input_{i}") for i, shape in enumerate(shapes.values())]

    def forward(is_training: bool, *tensors: Tensor) -> Tensor:
        given, layers = dict(zip(shapes, tensors, strict=True)), Layers({}, ops)
        layers.is_training = is_training
        return encoder(layers, given, {key: given[key] for key in rows})

    training, acting = (
        tf.function(functools.partial(forward, flag), autograph=False) for flag in (True, False)
    )
    for operation in training.get_concrete_function(*specs).graph.get_operations():
        if operation.op_def.is_stateful and operation.type.startswith(("Random", "ReadVariable")):
            raise _refusal(
                encoder.name,
                f"could not resume exactly: {_layer_of(encoder, operation.name)} draws random "
                "numbers without a keras.random.SeedGenerator of its own, or reads a variable that "
                "belongs to no layer.",
            )
    model = _to_onnx(acting.get_concrete_function(*specs))
    for node in all_nodes(model.graph):
        if not onnx.defs.has(node.op_type) or node.op_type.startswith("Random"):
            raise _refusal(
                encoder.name,
                "cannot be exported to ONNX, in which policies act: "
                f"{_layer_of(encoder, node.name)} uses the operation {node.op_type}.",
            )
    graph, size = model.graph, encoder.blank_output.shape[1]
    names = {f"{spec.name}:0": key for spec, key in zip(specs, shapes, strict=True)}
    canonicalize(graph, names | {graph.output[0].name: "features"})
    declare = functools.partial(
        onnx.helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT
    )
    graph.ClearField("input")
    graph.input.extend(declare(key, shape=shape) for key, shape in shapes.items())
    graph.output[0].CopyFrom(declare("features", shape=(None, size)))
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    return bytes(model.SerializeToString())


def _to_onnx(function: Any) -> onnx.ModelProto:
    """tf2onnx's own `from_function` takes the tensors that a layer holds for inputs."""
    import tf2onnx
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
    from tensorflow.python.util import deprecation

    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    with deprecation.silence():  # both calls use TensorFlow 1, which a user cannot change
        frozen = convert_variables_to_constants_v2(function, False, aggressive_inlining=True)
        return tf2onnx.convert.from_graph_def(
            frozen.graph.as_graph_def(add_shapes=True),
            input_names=[x.name for x in frozen.inputs],
            output_names=[x.name for x in frozen.outputs],
            opset=OPSET,
            custom_op_handlers={"Erfc": (_erfc, [])},
        )[0]


def _erfc(graph: Any, node: Any, *_: Any) -> None:
    """GELU uses it, and tf2onnx does not know it."""
    one = graph.make_const(f"{node.name}/one", np.ones((), np.float32))
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], graph.make_node("Erf", node.input).output[0]])


def _layer_of(encoder: KerasEncoder, operation: str) -> str:
    """Name the innermost layer in an operation's scope, in which TensorFlow may number names."""
    layers = {layer.name: layer for layer in encoder.layer._flatten_layers()}
    scopes = [name for x in operation.split("/")[-2::-1] for name in (x.rpartition("_")[0], x)]
    layer = next((layers[name] for name in scopes if name in layers), encoder.layer)
    return f"its layer {layer.name} ({type(layer).__name__})"


def _converted_in_a_subprocess(name: str, spaces: str) -> bytes:
    variables = {"KERAS_BACKEND": "tensorflow", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.NamedTemporaryFile() as result:
        done = subprocess.run(
            [sys.executable, "-m", __name__, name, result.name],
            input=spaces,
            env=os.environ | variables | {"CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
        )
        if done.returncode == _REFUSED:
            raise InputError(result.read().decode())
        if done.returncode:
            raise _refusal(name, f"could not be converted to ONNX:\n{done.stderr[-2000:]}")
        return result.read()


def _compare(graph: bytes, encoder: KerasEncoder) -> None:
    """The layer is built anew, as in a resume. It takes all rows at once, and the graph each."""
    rng, weights, shapes = generator(0, "encoder"), encoder.weights(), encoder.features.shapes
    inputs = {key: rng.random((3, *shape), np.float32) for key, shape in shapes.items()}
    tensors = keras.tree.map_structure(ops.convert_to_tensor, (weights, inputs))
    wanted = np.asarray(encoder(Layers({}, ops), *tensors))
    model = with_constants(onnx.load_from_string(graph), weights)
    session = open_session(model.SerializeToString())
    rows = [{key: x[row : row + 1] for key, x in inputs.items()} for row in range(3)]
    found = np.concatenate([session.run(None, row)[0] for row in rows])
    if not np.allclose(found, wanted, _TOLERANCE, _TOLERANCE):
        raise _refusal(
            encoder.name,
            "does not give the same features each time. It may not mix the rows of a batch while "
            "acting, or hold unseeded random numbers outside its variables.",
        )


def _refusal(name: str, reason: str) -> InputError:
    return InputError(f"agent.encoder: {name} {reason}")


def _main(name: str, result: str) -> None:
    try:
        Path(result).write_bytes(_checked(name, sys.stdin.read(), None)[0])
    except InputError as error:
        Path(result).write_text(str(error))
        sys.exit(_REFUSED)


if __name__ == "__main__":
    _main(*sys.argv[1:])
