"""Spaces and values as built-in types, for stored manifests and for another interpreter.

Nothing of NumPy's or Gymnasium's is pickled, because their pickles vary between releases.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces as gs
from numpy.typing import NDArray

LEAVES = (gs.Box, gs.Discrete, gs.MultiDiscrete, gs.MultiBinary)
_PROTOCOL = 4


def describe(space: gs.Space[Any]) -> dict[str, Any]:
    if isinstance(space, gs.Dict):  # pairs, because the order of the keys matters
        return {"kind": "Dict", "spaces": [[k, describe(v)] for k, v in space.spaces.items()]}
    if isinstance(space, gs.Tuple):
        return {"kind": "Tuple", "spaces": [describe(child) for child in space.spaces]}
    if not isinstance(space, LEAVES):
        return {"kind": "Other", "name": type(space).__name__, "text": str(space)}
    shared = {"shape": [int(n) for n in space.shape or ()], "dtype": str(space.dtype)}
    if isinstance(space, gs.Box):
        return {"kind": "Box", "low": _bound(space.low), "high": _bound(space.high), **shared}
    if isinstance(space, gs.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), **shared}
    if isinstance(space, gs.MultiDiscrete):
        start = getattr(space, "start", np.zeros_like(space.nvec))  # new in Gymnasium 0.29
        sizes = {"n": space.nvec.tolist(), "start": start.tolist()}
        return {"kind": "MultiDiscrete", **sizes, **shared}
    return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist(), **shared}


def rebuild(stored: dict[str, Any]) -> gs.Space[Any]:
    """The space that `describe` was given."""
    kind = stored["kind"]
    space: gs.Space[Any]
    if kind == "Dict":
        space = gs.Dict([(key, rebuild(child)) for key, child in stored["spaces"]])
    elif kind == "Tuple":
        space = gs.Tuple(map(rebuild, stored["spaces"]))
    elif kind == "Box":
        dtype, shape = stored["dtype"], tuple(stored["shape"])
        low, high = (np.resize(np.array(stored[k], dtype), shape) for k in ("low", "high"))
        space = gs.Box(low, high, shape, dtype)
    elif kind == "Discrete":
        space = gs.Discrete(stored["n"], start=stored["start"])
        space.dtype = np.dtype(stored["dtype"])
    elif kind == "MultiDiscrete":
        space = gs.MultiDiscrete(stored["n"], stored["dtype"], start=stored["start"])
    elif kind == "Other":  # only so that `Spaces` can refuse it by name
        space = type(stored["name"], (gs.Space,), {"__repr__": lambda _: stored["text"]})()
    else:
        space = gs.MultiBinary(stored["n"])
    return space


def _bound(bound: NDArray[Any]) -> list[Any]:
    """A flat list, of one entry if all are equal. Infinities are text, since JSON has none."""
    flat = bound.ravel()
    values = flat[:1] if np.all(flat == flat[:1]) else flat
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]


def dumps(message: Any, convert: Callable[[Any], Any]) -> bytes:
    """Serialises plain values and arrays. `convert` gives a substitute for any other value."""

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
    """Converts anything that NumPy reads, as an observation may be. The rest becomes a name."""
    if isinstance(value, tuple):
        return tuple(value)
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return array
    return array.tolist() if array.ndim else f"<{type(value).__name__}>"
