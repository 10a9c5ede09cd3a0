"""Laying one config over another."""

from collections.abc import Iterator, Mapping
from typing import Any

from rollyard.core.errors import InputError

_DEPTH_LIMIT = 64  # a file's own 32 levels, and as many again from dots in its keys


def merged(
    base: Mapping[str, Any], over: Mapping[str, Any], path: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Mappings merge key by key; anything else, a list too, is replaced.

    An empty section changes nothing. Inside `kwargs`, though, null is a value like any other.
    `path` holds the keys that lead to these two sections.
    """
    result = dict(base)
    for key, value in over.items():
        old = result.get(key)
        if isinstance(value, Mapping):
            old = _in_full(old, (*path, key))
        if isinstance(old, Mapping) and isinstance(value, Mapping):
            result[key] = merged(old, value, (*path, key))
        elif "kwargs" in path or value is not None or not isinstance(old, Mapping):
            result[key] = value
    return result


def expanded(mapping: Mapping[str, Any], source: str) -> dict[str, Any]:
    """`mapping` with each dotted key at its top turned into nested sections."""
    result: dict[str, Any] = {}
    for dotted, value in mapping.items():
        _require_shallow(str(dotted), value, source)
        for key in reversed(str(dotted).split(".")):
            value = {key: value}
        if repeated := _shared_key(result, value):
            raise InputError(f"{source}: {repeated} is given twice. Remove one.")
        result = merged(result, value)
    return result


def leaves(mapping: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Each value that is not a section, by its dotted key."""
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{inner}", leaf) for inner, leaf in leaves(value))
        else:
            yield str(key), value


def _in_full(value: Any, path: tuple[str, ...]) -> Any:
    """The mapping that a short form of `env.metrics`, or of one of its metrics, stands for."""
    match path[1:] if path[0] == "evaluate" else path, value:
        case ("env", "metrics"), str(name):
            return {name: "last"}
        case ("env", "metrics"), [*names] if all(isinstance(name, str) for name in names):
            return dict.fromkeys(names, "last")
        case ("env", "metrics", _), str(reduction):
            return {"reduce": reduction}
    return value


def _require_shallow(key: str, value: Any, source: str) -> None:
    """Level by level, since a value that fails this would overflow a recursive walk."""
    level = [value]
    for _ in range(_DEPTH_LIMIT - key.count(".")):
        nested = {id(item): item for item in level if isinstance(item, Mapping | list | tuple)}
        if not nested:
            return
        level = [
            inner
            for item in nested.values()
            for inner in (item.values() if isinstance(item, Mapping) else item)
        ]
    where = "" if source.strip() == key else f"{source}: "
    shown = key if len(key) <= 60 else key[:57] + "..."
    raise InputError(
        f"{where}{shown} is nested over {_DEPTH_LIMIT} deep, or holds itself. Each dot in a key "
        "is a level: use fewer."
    )


def _shared_key(first: Mapping[str, Any], second: Mapping[str, Any]) -> str | None:
    for key in first.keys() & second.keys():
        if isinstance(first[key], Mapping) and isinstance(second[key], Mapping):
            if inner := _shared_key(first[key], second[key]):
                return f"{key}.{inner}"
        elif first[key] is not None and second[key] is not None:
            return key
    return None
