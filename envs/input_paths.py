"""The files that an environment's arguments name, and finding them on another machine.

A job on a pool is sent a copy of the working directory and of the files outside it. A file at an
absolute path may also be the machine's own, which then has to match.
"""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rollyard.core.errors import InputError
from rollyard.core.player_names import names_an_onnx_file
from rollyard.envs.config import EnvConfig
from rollyard.envs.portable.checksums import checksum

SENT = ".rollyard-inputs"
"""The folder in a job's working directory that holds inputs from outside the user's."""
INDEX = f"{SENT}.json"
"""The file that lists, for each path as it is written, the files that were sent for it."""


def arguments(config: EnvConfig) -> list[Any]:
    """The environment's keyword arguments, and then each wrapper's."""
    return [config.kwargs, *(wrapper.kwargs for wrapper in config.wrappers)]


def named_paths(config: EnvConfig) -> list[str]:
    """The files and folders that any argument or fixed player names, as they are written there."""
    return paths_among([arguments(config), [*filter(names_an_onnx_file, config.player_names)]])


def paths_among(values: list[Any]) -> list[str]:
    return sorted({text for text in _texts(values) if _exists(text)})


def is_outside(text: str) -> bool:
    """Whether a copy of the working directory would not hold this path."""
    return text.startswith(("/", "~")) or Path(os.path.normpath(text)).parts[:1] == ("..",)


def sent_as(text: str) -> Path:
    parts = Path(os.path.normpath(text).lstrip("/")).parts
    return Path(SENT, *("__" if part == ".." else part for part in parts))


def located(text: str) -> str:
    """The path to open: this machine's own file if it has one, or else the copy that was sent."""
    if not is_outside(text) or not Path(INDEX).is_file():
        return text
    needed = json.loads(Path(INDEX).read_bytes()).get(text)
    if not needed or (text.startswith(("/", "~")) and all(map(_exists, needed))):
        return text
    return str(sent_as(text).absolute()) + ("/" if text.endswith("/") else "")


def _exists(text: str) -> bool:
    """Unlike `Path`, this takes any text, however long or odd."""
    return "\0" not in text and os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def absolute_checksums(paths: Iterable[str]) -> dict[str, str]:
    """The checksums of the files at absolute paths that this machine has."""
    absolute = (path for path in paths if path.startswith(("/", "~")))
    return {path: found for path in absolute if (found := checksum(Path(path)))}


def require_same_files(expected: dict[str, str], found: dict[str, str], where: str = "") -> None:
    """Raises InputError for files that differ. A missing one passes: a copy may have been sent."""
    if names := [name for name in sorted(found) if found[name] != expected.get(name, found[name])]:
        raise InputError(f"{where}These are not as where the job runs: {', '.join(names)}.")
