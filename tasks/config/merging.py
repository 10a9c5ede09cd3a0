"""Merging configs, and converting between dotted keys and nested sections."""

import difflib
import re
from collections.abc import Iterator, Mapping, Set
from fnmatch import fnmatchcase
from typing import Any

from rollyard.core.errors import InputError

_DEPTH_LIMIT = 64  # a file's own 32 levels, and as many again from dots in its keys
_OF_A_METRIC = re.compile(r"((?:evaluate\.|gate\.)?env\.metrics)\.(.+)\.(.+)")


def merged(
    base: Mapping[str, Any], over: Mapping[str, Any], path: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Merge `over` into `base`: mappings key by key, while any other value is replaced.

    An empty section changes nothing. Inside `kwargs`, though, null is a value like any other.
    `path` holds the keys that lead to these two sections.
    """
    result = dict(base)
    if path[-2:] == ("env", "players"):  # or an earlier name would win over a later pattern
        covered = {old for new in over for old in base if fnmatchcase(str(old), str(new))}
        result = {key: x for key, x in base.items() if key in over or key not in covered}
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
    """Turn each dotted key at the top of `mapping` into nested sections."""
    result: dict[str, Any] = {}
    for dotted, value in mapping.items():
        _require_shallow(str(dotted), value, source)
        for key in reversed(_path(str(dotted))):
            value = {key: value}
        if repeated := _shared_key(result, value):
            raise InputError(f"{source}: {repeated} is given twice. Remove one.")
        result = merged(result, value)
    return result


def leaves(mapping: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each value that is not a section, with its dotted key."""
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{inner}", leaf) for inner, leaf in leaves(value))
        else:
            yield str(key), value


def _path(dotted: str) -> list[str]:
    """Split a key. A metric's name may have dots, as in `env.metrics.kpi.revenue.missing`.

    A misspelt `reduce` or `missing` is no part of the name, so it is refused as an unknown key.
    """
    if found := _OF_A_METRIC.fullmatch(dotted):
        is_setting = difflib.get_close_matches(found[3], ["reduce", "missing"], cutoff=0.8)
        below = [found[2], found[3]] if is_setting else [f"{found[2]}.{found[3]}"]
        return [*found[1].split("."), *below]
    return dotted.split(".")


def _in_full(value: Any, path: tuple[str, ...]) -> Any:
    """Expand a short form of `env.metrics`, or of one of its metrics, to a mapping."""
    match path[1:] if path[0] in ("evaluate", "gate") else path, value:
        case ("env", "metrics"), str(name):
            return {name: {}}
        case ("env", "metrics"), [*names] if all(isinstance(name, str) for name in names):
            return {name: {} for name in names}
        case ("env", "metrics", _), str(reduction):
            return {"reduce": reduction}
    return value


def _require_shallow(key: str, value: Any, source: str) -> None:
    """Refuse a deep value. It is walked level by level, as it might overflow a recursion."""
    level = [value]
    for _ in range(_DEPTH_LIMIT - key.count(".")):
        nested = {id(v): v for v in level if isinstance(v, Mapping | Set | list | tuple)}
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


def _shared_key(
    first: Mapping[str, Any], second: Mapping[str, Any], path: tuple[str, ...] = ()
) -> str | None:
    for key in first.keys() & second.keys():
        old, new = _in_full(first[key], (*path, key)), second[key]
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            if inner := _shared_key(old, new, (*path, key)):
                return f"{key}.{inner}"
        elif old is not None and new is not None:
            return key
    return None
