"""Storing nested arrays and plain values as one safetensors file, which can hold no code."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from rollyard.core.errors import InputError
from rollyard.core.protocols import Arrays

_STRUCTURE = "structure"


def pack_arrays(arrays: Arrays) -> bytes:
    return safetensors.numpy.save(_contiguous(arrays))


def unpack_arrays(data: bytes) -> Arrays:
    return {name: array.copy() for name, array in safetensors.numpy.load(data).items()}


def save_arrays(arrays: Arrays, path: Path) -> None:
    """Write the bytes of `pack_arrays` to a file, with no copy of them in memory."""
    safetensors.numpy.save_file(_contiguous(arrays), path)


def load_arrays(path: Path) -> Arrays:
    return safetensors.numpy.load_file(path, backend="pread")


def pack(tree: Any) -> bytes:
    return pack_arrays(flattened(tree))


def unpack(data: bytes) -> Any:
    return nested(unpack_arrays(data))


def flattened(tree: Any) -> Arrays:
    """Return a tree's arrays by number, and its structure as one more array of JSON bytes."""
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
    return {**arrays, _STRUCTURE: np.frombuffer(structure, np.uint8)}


def nested(arrays: Arrays) -> Any:
    """Rebuild the tree that `flattened` was given."""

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


def _contiguous(arrays: Arrays) -> Arrays:
    """safetensors writes an array's memory as it lies, which for a transposed one is wrong."""
    return {name: np.asarray(array, order="C") for name, array in arrays.items()}
