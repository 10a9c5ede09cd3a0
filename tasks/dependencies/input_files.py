"""An environment's input files: finding them, storing them with a run, sending them to pools."""

import itertools
import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from rollyard.envs import input_paths
from rollyard.envs.config import EnvConfig
from rollyard.envs.portable.checksums import checksum
from rollyard.infra.stores import Store, at_once
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies import bundles
from rollyard.tasks.dependencies.secret_files import FileFilter, expand_home, is_key_file
from rollyard.tasks.records.commits import File, sha256
from rollyard.tasks.records.manifests import INPUTS_FOLDER, RunManifest
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)
_MOST_BYTES = 16 * 2**20
_MOST_ENTRIES = 1000
"""In a folder with more, only the files that the environment is seen to read are inputs."""
_MOST_OF_A_FOLDER = 2**30
_MOST_MESSAGES = 20
_NOT_DATA = re.compile(
    r"^(\.|readme|licen[cs]e|events\.out\.)|(\.(md|rst|log|pyc|bak|tmp)|~)$", re.I
)
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".xml", ".ini", ".cfg")


def named_paths(config: RunConfig) -> list[str]:
    """Return the files and folders that the arguments of the run's environments and hooks name."""
    of_envs = map(input_paths.named_paths, (config.env, config.evaluation_env))
    return input_paths.paths_among([*of_envs, *(hook.kwargs for hook in config.train.hooks)])


def named_inputs(config: RunConfig) -> dict[str, str]:
    """Return checksums of the files that arguments name, and of config files in named folders."""
    paths = named_paths(config)
    file_filter = FileFilter()
    found_in_folders = (member for text in paths for member in _config_files_in(text))
    members = [m for m in found_in_folders if not file_filter.why_withheld(m, by_content=False)]
    tracked = itertools.filterfalse(is_key_file, paths + members)
    return {text: found for text in tracked if (found := checksum(Path(text)))}


def named_with_data(env: EnvConfig) -> list[str]:
    """Return the paths that the arguments name, and all data files in the named folders."""
    paths = input_paths.named_paths(env)
    found = list(paths)
    for text in paths:
        members = [path for path in _files_in(text) if not _NOT_DATA.search(Path(path).name)]
        if sum(expand_home(member).stat().st_size for member in members) <= _MOST_OF_A_FOLDER:
            found += members
    return found


def checksums(paths: Iterable[str]) -> dict[str, str]:
    return {path: checksum(Path(input_paths.located(path))) for path in paths}


def current_inputs(run: Run, outputs: Collection[str] = ()) -> dict[str, str]:
    """Return today's checksums of a run's inputs. An output or a key file keeps its old one."""
    recorded, outputs = run.state.inputs, {*outputs, *run.state.outputs}
    return recorded | checksums(p for p in recorded if p not in outputs and not is_key_file(p))


def read_sendable(inputs: dict[str, str]) -> tuple[dict[str, bytes], dict[str, str]]:
    """Return the contents of the inputs that may leave this machine, and why others may not."""
    contents, reasons, room, file_filter = {}, {}, _MOST_BYTES, FileFilter()
    for text, wanted in inputs.items():
        path = expand_home(text)
        if not wanted or not path.is_file():  # gone, or this is a job that was sent it
            continue
        if path.stat().st_size > room:
            reasons[text] = f"a run keeps only {_MOST_BYTES >> 20} MiB of inputs"
        elif reason := file_filter.why_withheld(text):
            reasons[text] = reason
        elif sha256(data := path.read_bytes()) == wanted:
            contents[text], room = data, room - len(data)
    return contents, reasons


def key_of(path: str, checksum: str) -> str:
    return f"{INPUTS_FOLDER}/{checksum}/{Path(path).name}"


def storable(inputs: dict[str, str], envs: Iterable[EnvConfig]) -> dict[str, str]:
    """Leave out the inputs outside the working directory, unless the config names them."""
    named = [Path(text) for env in envs for text in input_paths.named_paths(env)]
    return {
        text: wanted
        for text, wanted in inputs.items()
        if not input_paths.is_outside(text) or any(map(Path(text).is_relative_to, named))
    }


def keep(
    inputs: dict[str, str], folder: Store, only: Collection[str] | None = None
) -> dict[str, bytes]:
    """Copy inputs into a run's or a model's folder, and log those that have to stay out."""
    contents, reasons = read_sendable(inputs)
    left = [(text, reason) for text, reason in reasons.items() if only is None or text in only]
    for text, reason in left[:_MOST_MESSAGES]:
        logger.info("%s is not stored with the inputs: %s.", text, reason)
    if len(left) > _MOST_MESSAGES:
        logger.info("Nor are %s more files.", f"{len(left) - _MOST_MESSAGES:,}")
    store({text: data for text, data in contents.items() if only is None or text in only}, folder)
    return contents


def store(contents: dict[str, bytes], folder: Store) -> dict[str, File]:
    """Write each content below `inputs/`, unless it is there already."""

    def write(text: str) -> File:
        data = contents[text]
        if folder.read(key := key_of(text, sha256(data))) != data:
            folder.write(key, data)
        return File.of(key, data)

    return dict(zip(contents, at_once(write, list(contents)), strict=True))


def sent_with(bundle: bytes | None, config: RunConfig, contents: dict[str, bytes]) -> bytes | None:
    """Return the bundle, extended by the inputs that lie outside the working directory."""
    outside = {text: data for text, data in contents.items() if input_paths.is_outside(text)}
    if bundle and input_paths.INDEX in bundles.names(bundle):
        return bundle
    index = {text: [text] for text in outside}
    for text in filter(input_paths.is_outside, named_paths(config)):
        if members := [member for member in _config_files_in(text) if member in outside]:
            index[text] = members
            if sum(path.is_file() for path in _entries(expand_home(text))) > len(members):
                logger.info("Of the folder %s, only config files are sent to the pools.", text)
        elif text.startswith("..") and expand_home(text).is_dir():
            logger.warning("The folder %s has no config files, and will not reach the pools.", text)
    if not outside:
        return bundle
    added = {str(input_paths.sent_as(text)): data for text, data in outside.items()}
    return bundles.extended(bundle, added | {input_paths.INDEX: json.dumps(index).encode()})


def _config_files_in(text: str) -> list[str]:
    return [path for path in _files_in(text) if Path(path).suffix.lower() in _CONFIG_SUFFIXES]


def _files_in(text: str) -> list[str]:
    """List a folder's files, or none if it is large or holds the working directory."""
    root = expand_home(text)
    if not root.is_dir() or Path.cwd().is_relative_to(root.resolve()):
        return []
    entries = list(itertools.islice(_entries(root), _MOST_ENTRIES + 1))
    if len(entries) > _MOST_ENTRIES:
        return []
    return sorted(str(text / path.relative_to(root)) for path in entries if path.is_file())


def _entries(folder: Path) -> Iterator[Path]:
    """Walk a folder, but not into hidden folders, links or runs."""
    if not os.access(folder, os.R_OK | os.X_OK) or (folder / RunManifest.filename).exists():
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            yield Path(entry)
            if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                yield from _entries(Path(entry))
