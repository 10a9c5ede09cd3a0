"""Nested arrays and plain values as one safetensors file. Nothing in it can be code."""

import json
from typing import Any

import numpy as np
import safetensors.numpy

from rollyard.core.errors import InputError
from rollyard.core.protocols import Arrays

_STRUCTURE = "structure"


def pack_arrays(arrays: Arrays) -> bytes:
    # safetensors writes an array's memory as it lies, so a transposed one must be laid out anew.
    return safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in arrays.items()})


def unpack_arrays(data: bytes) -> Arrays:
    return {name: array.copy() for name, array in safetensors.numpy.load(data).items()}


def pack(tree: Any) -> bytes:
    arrays: Arrays = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            name = str(len(arrays))
            arrays[name] = np.asarray(value)
            return {"array" if isinstance(value, np.ndarray) else "scalar": name}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": encode(np.frombuffer(value, np.uint8))}
        if isinstance(value, dict):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if type(value) in (list, tuple):
            return {type(value).__name__: [encode(item) for item in value]}
        raise InputError(
            f"A state holds a {type(value).__name__}, which cannot be saved. get_state may return "
            "numeric arrays, numbers, text and bytes, in dicts, lists and tuples. "
            "Or set env.restore=replay."
        )

    structure = json.dumps(encode(tree)).encode()
    return pack_arrays({**arrays, _STRUCTURE: np.frombuffer(structure, np.uint8)})


def unpack(data: bytes) -> Any:
    arrays = unpack_arrays(data)

    def decode(node: Any) -> Any:
        match node:
            case {"array": name}:
                return arrays[name]
            case {"scalar": name}:
                return arrays[name][()]
            case {"bytes": array}:
                return decode(array).tobytes()
            case {"dict": pairs}:
                return {decode(key): decode(item) for key, item in pairs}
            case {"list": items}:
                return [decode(item) for item in items]
            case {"tuple": items}:
                return tuple(decode(item) for item in items)
        return node

    return decode(json.loads(arrays[_STRUCTURE].tobytes()))
