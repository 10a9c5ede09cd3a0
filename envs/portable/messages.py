"""Messages between interpreters. Only built-in types cross: NumPy's pickles vary by release."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_PROTOCOL = 4


def dumps(message: Any, convert: Callable[[Any], Any]) -> bytes:
    """`convert` is given each value of another type, and returns one to send instead."""

    def plain(value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str, bytes):
            return value
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return kind, (value.dtype.str, value.shape, value.tobytes())
        if isinstance(value, Mapping):
            return "dict", [(plain(key), plain(item)) for key, item in value.items()]
        if type(value) in (list, tuple):
            return type(value).__name__, [plain(item) for item in value]
        if isinstance(value, str):
            return str.__str__(value)
        base: Any
        for base in (int, float, bytes):
            if isinstance(value, base):
                return base(value)
        return plain(convert(value))

    return pickle.dumps(plain(message), _PROTOCOL)


def loads(data: bytes) -> Any:
    return _restored(pickle.loads(data))


def _restored(node: Any) -> Any:
    if not isinstance(node, tuple):
        return node
    kind, content = node
    if kind in ("array", "scalar"):
        dtype, shape, data = content
        array = np.frombuffer(data, dtype).reshape(shape)
        return array.copy() if kind == "array" else array[()]
    if kind == "dict":
        return {_restored(key): _restored(item) for key, item in content}
    items = [_restored(item) for item in content]
    return items if kind == "list" else tuple(items)


def as_data(value: Any) -> Any:
    """For observations, which may be anything that NumPy reads. The rest crosses as a name."""
    if isinstance(value, tuple):
        return tuple(value)
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return array
    return array.tolist() if array.ndim else f"<{type(value).__name__}>"
