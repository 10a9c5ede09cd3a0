"""The files that an environment is built from: finding them, storing them, sending them along."""

import functools
import itertools
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rollyard.envs import files
from rollyard.envs.portable.checksums import checksum
from rollyard.infra.stores import Store
from rollyard.tasks.config.model import RunConfig
from rollyard.tasks.records.manifests import Birth
from rollyard.tasks.records.record import sha256
from rollyard.tasks.runs import bundles
from rollyard.tasks.runs.withholding import Rule, why_withheld

logger = logging.getLogger(__name__)
FOLDER = "inputs"
MOST_BYTES = 16 * 2**20
MOST_ENTRIES = 1000
"""A folder with more is data, not configuration."""
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".xml", ".ini", ".cfg")


def named(config: RunConfig) -> dict[str, str]:
    """Checksums by path: the files with content that arguments name, and folders' config files."""
    paths = _named_paths(config)
    withheld = functools.partial(Rule().why_withheld, by_content=False)
    members = [member for text in paths for member in _members(text) if not withheld(member)]
    return {text: found for text in paths + members if (found := checksum(Path(text)))}


def current(paths: Iterable[str]) -> dict[str, str]:
    return {path: checksum(Path(files.located(path))) for path in paths}


def readable(inputs: dict[str, str]) -> tuple[dict[str, bytes], dict[str, str]]:
    """The contents of those that may leave this machine, and why each of the others may not."""
    contents, reasons, room = {}, {}, MOST_BYTES
    for text, wanted in inputs.items():
        path = _path(text)
        if not wanted or not path.is_file():  # gone, or this is a job that was sent it
            continue
        if reason := why_withheld(text):
            reasons[text] = reason
        elif path.stat().st_size > room:
            reasons[text] = f"a run keeps only {MOST_BYTES >> 20} MiB of inputs"
        elif sha256(data := path.read_bytes()) == wanted:
            contents[text], room = data, room - len(data)
    return contents, reasons


def key_of(path: str, checksum: str) -> str:
    return f"{FOLDER}/{checksum}/{Path(path).name}"


def store(contents: dict[str, bytes], folder: Store) -> None:
    for text, data in contents.items():
        if folder.read(key := key_of(text, sha256(data))) != data:
            folder.write(key, data)


def sent_with(bundle: bytes | None, config: RunConfig, contents: dict[str, bytes]) -> bytes | None:
    """The bundle, with the inputs that lie outside the working directory."""
    outside = {text: data for text, data in contents.items() if files.is_outside(text)}
    if bundle and files.INDEX in bundles.names(bundle):
        return bundle
    index = {text: [text] for text in outside}
    for text in filter(files.is_outside, _named_paths(config)):
        if members := [member for member in _members(text) if member in outside]:
            index[text] = members
            if sum(path.is_file() for path in _entries(_path(text))) > len(members):
                logger.info("Of the folder %s, only config files are sent to the pools.", text)
        elif text.startswith("..") and _path(text).is_dir():
            logger.warning("The folder %s has no config files, and will not reach the pools.", text)
    if not outside:
        return bundle
    added = {str(files.sent_as(text)): data for text, data in outside.items()}
    return bundles.extended(bundle, added | {files.INDEX: json.dumps(index).encode()})


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (that raises for an unknown user)


def _named_paths(config: RunConfig) -> list[str]:
    return sorted({*files.named_paths(config.env), *files.named_paths(config.evaluation_env)})


def _members(text: str) -> list[str]:
    """The config files in a folder, unless that is large or holds the working directory."""
    root = _path(text)
    if not root.is_dir() or Path.cwd().is_relative_to(root.resolve()):
        return []
    entries = list(itertools.islice(_entries(root), MOST_ENTRIES + 1))
    if len(entries) > MOST_ENTRIES:
        logger.info("%s has over %s entries, so it is not an input.", text, f"{MOST_ENTRIES:,}")
        return []
    found = (path for path in entries if path.suffix.lower() in _CONFIG_SUFFIXES and path.is_file())
    return sorted(str(text / path.relative_to(root)) for path in found)


def _entries(folder: Path) -> Iterator[Path]:
    """Without what is hidden, what a link leads to, or a run."""
    if not os.access(folder, os.R_OK | os.X_OK) or (folder / Birth.filename).exists():
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            yield Path(entry)
            if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                yield from _entries(Path(entry))
