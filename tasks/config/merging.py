"""Laying one config over another."""

from collections.abc import Iterator, Mapping
from typing import Any

from rollyard.core.errors import InputError


def merged(
    base: Mapping[str, Any], over: Mapping[str, Any], verbatim: bool = False
) -> dict[str, Any]:
    """Mappings merge key by key; anything else, a list too, is replaced.

    An empty section changes nothing. Inside `kwargs`, though, null is a value like any other.
    """
    result = dict(base)
    for key, value in over.items():
        old = result.get(key)
        if isinstance(old, Mapping) and isinstance(value, Mapping):
            result[key] = merged(old, value, verbatim or key == "kwargs")
        elif verbatim or value is not None or not isinstance(old, Mapping):
            result[key] = value
    return result


def expanded(mapping: Mapping[str, Any], source: str) -> dict[str, Any]:
    """`mapping` with each dotted key at its top turned into nested sections."""
    result: dict[str, Any] = {}
    for dotted, value in mapping.items():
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


def _shared_key(first: Mapping[str, Any], second: Mapping[str, Any]) -> str | None:
    for key in first.keys() & second.keys():
        if isinstance(first[key], Mapping) and isinstance(second[key], Mapping):
            if inner := _shared_key(first[key], second[key]):
                return f"{key}.{inner}"
        elif first[key] is not None and second[key] is not None:
            return key
    return None
