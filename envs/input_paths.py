"""The paths in an environment's arguments, and where a job finds those that it was sent."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rollyard.core.errors import InputError
from rollyard.envs.config import EnvConfig
from rollyard.envs.portable.checksums import checksum

SENT = ".rollyard-inputs"
"""In a job's working directory: the inputs from outside the user's, laid out as they were."""
INDEX = f"{SENT}.json"
"""The files that were sent for each path, as it is written."""


def arguments(config: EnvConfig) -> list[Any]:
    """The environment's, and then each wrapper's."""
    return [config.kwargs, *(wrapper.kwargs for wrapper in config.wrappers)]


def named_paths(config: EnvConfig) -> list[str]:
    """As written: the files and folders that any argument names."""
    return sorted({text for text in _texts(arguments(config)) if _exists(text)})


def is_outside(text: str) -> bool:
    """Whether a copy of the working directory would not hold this path."""
    return text.startswith(("/", "~")) or Path(os.path.normpath(text)).parts[:1] == ("..",)


def sent_as(text: str) -> Path:
    parts = Path(os.path.normpath(text).lstrip("/")).parts
    return Path(SENT, *("__" if part == ".." else part for part in parts))


def located(text: str) -> str:
    """The path, or that of the copy which was sent. What this machine has itself comes first."""
    if not is_outside(text) or not Path(INDEX).is_file():
        return text
    needed = json.loads(Path(INDEX).read_bytes()).get(text)
    if not needed or (text.startswith(("/", "~")) and all(map(_exists, needed))):
        return text
    return str(sent_as(text).absolute()) + ("/" if text.endswith("/") else "")


def relocated(value: Any) -> Any:
    """A deep copy of `value` in which every path is `located`."""
    if isinstance(value, dict):
        return {key: relocated(item) for key, item in value.items()}
    if isinstance(value, list):
        return [relocated(item) for item in value]
    return located(value) if isinstance(value, str) else value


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
    """This machine's checksums of those that it has."""
    absolute = (path for path in paths if path.startswith(("/", "~")))
    return {path: found for path in absolute if (found := checksum(Path(path)))}


def require_same_files(expected: dict[str, str], found: dict[str, str], where: str = "") -> None:
    """A file that is missing is left for the environment to miss: it may have been sent a copy."""
    if names := [name for name in sorted(found) if found[name] != expected.get(name, found[name])]:
        raise InputError(f"{where}These are not as where the job runs: {', '.join(names)}.")
