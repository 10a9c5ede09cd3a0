"""Values and spaces that are nested in Dicts and Tuples, and the dotted keys of their entries."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Union

from gymnasium import spaces as gs

Space = gs.Space[Any]
Path = tuple[Union[str, int], ...]
CONTAINERS = (gs.Dict, gs.Tuple)


def children(space: Space) -> list[tuple[str | int, Space]]:
    if isinstance(space, gs.Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, gs.Tuple) else []


def entries(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    """The space itself, and every space inside it, depth first."""
    yield path, space
    for key, child in children(space):
        yield from entries(child, (*path, key))


def leaves(space: Space, path: Path = ()) -> list[tuple[Path, Space]]:
    """The entries that hold no further spaces."""
    return [entry for entry in entries(space, path) if not isinstance(entry[1], CONTAINERS)]


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def nested(space: Space, values: Iterator[Any]) -> Any:
    """Puts a value for each of `leaves(space)` into the space's Dicts and Tuples."""
    if isinstance(space, gs.Dict):
        return {key: nested(child, values) for key, child in space.spaces.items()}
    if isinstance(space, gs.Tuple):
        return tuple(nested(child, values) for child in space.spaces)
    return next(values)


def look_up(info: Mapping[Any, Any], key: str) -> Any:
    """The value under a dotted key, or None. A dot may also be part of a key of `info` itself."""
    if (value := info.get(key)) is not None or "." not in key:
        return value
    for cut in (index for index, letter in enumerate(key) if letter == "."):
        inner = info.get(key[:cut])
        if isinstance(inner, Mapping) and (value := look_up(inner, key[cut + 1 :])) is not None:
            return value
    return None
