"""The files that an environment is built from: finding them, storing them, sending them along."""

import functools
import itertools
import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from rollyard.core.credentials import Syntax, looks_random, secrets_in, words_of
from rollyard.envs import input_paths
from rollyard.envs.config import EnvConfig
from rollyard.envs.portable.checksums import checksum
from rollyard.infra.stores import Store, at_once
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies import bundles
from rollyard.tasks.dependencies.secret_files import Rule, why_content_is_credential
from rollyard.tasks.records.commits import File, sha256
from rollyard.tasks.records.manifests import INPUTS_FOLDER, RunManifest
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)
MOST_BYTES = 16 * 2**20
MOST_ENTRIES = 1000
"""Of a folder with more, only the files that the environment is seen to read are inputs."""
_MOST_OF_A_FOLDER = 2**30
_MOST_MESSAGES = 20
_NOT_DATA = re.compile(
    r"^(\.|readme|licen[cs]e|events\.out\.)|(\.(md|rst|log|pyc|bak|tmp)|~)$", re.I
)
_TOKEN_FILE = re.compile(r"_token$")
_SIGN_IN_FILE = re.compile(r"(^|_)(o?auth|tokens?|session|login)(_|$)")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".xml", ".ini", ".cfg")


def named(config: RunConfig) -> dict[str, str]:
    """Checksums by path: the files with content that arguments name, and folders' config files."""
    paths = _named_paths(config)
    withheld = functools.partial(Rule().why_withheld, by_content=False)
    members = [member for text in paths for member in _members(text) if not withheld(member)]
    tracked = itertools.filterfalse(is_credential, paths + members)
    return {text: found for text in tracked if (found := checksum(Path(text)))}


def named_with_data(env: EnvConfig) -> list[str]:
    """The files that arguments name, and all data in the folders that they name."""
    paths = input_paths.named_paths(env)
    found = list(paths)
    for text in paths:
        members = [path for path in _files_in(text) if not _NOT_DATA.search(Path(path).name)]
        if sum(_path(member).stat().st_size for member in members) <= _MOST_OF_A_FOLDER:
            found += members
    return found


def is_credential(text: str) -> bool:
    """By its name, or as a file that is there for a key. Replacing one changes no result."""
    path = _path(text)
    if not path.is_file():
        return False
    if why_content_is_credential(path.name, b""):
        return True
    is_small = path.stat().st_size < 8192 and os.access(path, os.R_OK)
    content = path.read_text("utf-8", "replace").strip() if is_small else ""
    if not content or _is_number(content):
        return False
    words = words_of(path.stem)
    if _TOKEN_FILE.search(words) and not re.search(r"[\s,]", content):
        return True
    if _SIGN_IN_FILE.search(words) and secrets_in(content, Syntax.SETTINGS):
        return True
    return content.startswith("-----BEGIN") or looks_random(content)


def current(paths: Iterable[str]) -> dict[str, str]:
    return {path: checksum(Path(input_paths.located(path))) for path in paths}


def readable(inputs: dict[str, str]) -> tuple[dict[str, bytes], dict[str, str]]:
    """The contents of those that may leave this machine, and why each of the others may not."""
    contents, reasons, room, rule = {}, {}, MOST_BYTES, Rule()
    for text, wanted in inputs.items():
        path = _path(text)
        if not wanted or not path.is_file():  # gone, or this is a job that was sent it
            continue
        if path.stat().st_size > room:
            reasons[text] = f"a run keeps only {MOST_BYTES >> 20} MiB of inputs"
        elif reason := rule.why_withheld(text):
            reasons[text] = reason
        elif sha256(data := path.read_bytes()) == wanted:
            contents[text], room = data, room - len(data)
    return contents, reasons


def key_of(path: str, checksum: str) -> str:
    return f"{INPUTS_FOLDER}/{checksum}/{Path(path).name}"


def storable(inputs: dict[str, str], envs: Iterable[EnvConfig]) -> dict[str, str]:
    """Of what an environment finds by itself, nothing outside the working directory is copied."""
    named = [Path(text) for env in envs for text in input_paths.named_paths(env)]
    return {
        text: wanted
        for text, wanted in inputs.items()
        if not input_paths.is_outside(text) or any(map(Path(text).is_relative_to, named))
    }


def keep(
    inputs: dict[str, str], folder: Store, only: Collection[str] | None = None
) -> dict[str, bytes]:
    """Copy them into a run's or a model's folder, and say which have to stay out."""
    contents, reasons = readable(inputs)
    left = [(text, reason) for text, reason in reasons.items() if only is None or text in only]
    for text, reason in left[:_MOST_MESSAGES]:
        logger.info("%s is not stored with the inputs: %s.", text, reason)
    if len(left) > _MOST_MESSAGES:
        logger.info("Nor are %s more files.", f"{len(left) - _MOST_MESSAGES:,}")
    store({text: data for text, data in contents.items() if only is None or text in only}, folder)
    return contents


def store(contents: dict[str, bytes], folder: Store) -> dict[str, File]:
    def write(text: str) -> File:
        data = contents[text]
        if folder.read(key := key_of(text, sha256(data))) != data:
            folder.write(key, data)
        return File(path=key, sha256=sha256(data), size=len(data))

    return dict(zip(contents, at_once(write, list(contents)), strict=True))


def sent_with(bundle: bytes | None, config: RunConfig, contents: dict[str, bytes]) -> bytes | None:
    """The bundle, with the inputs that lie outside the working directory."""
    outside = {text: data for text, data in contents.items() if input_paths.is_outside(text)}
    if bundle and input_paths.INDEX in bundles.names(bundle):
        return bundle
    index = {text: [text] for text in outside}
    for text in filter(input_paths.is_outside, _named_paths(config)):
        if members := [member for member in _members(text) if member in outside]:
            index[text] = members
            if sum(path.is_file() for path in _entries(_path(text))) > len(members):
                logger.info("Of the folder %s, only config files are sent to the pools.", text)
        elif text.startswith("..") and _path(text).is_dir():
            logger.warning("The folder %s has no config files, and will not reach the pools.", text)
    if not outside:
        return bundle
    added = {str(input_paths.sent_as(text)): data for text, data in outside.items()}
    return bundles.extended(bundle, added | {input_paths.INDEX: json.dumps(index).encode()})


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (that raises for an unknown user)


def _named_paths(config: RunConfig) -> list[str]:
    return sorted(
        {*input_paths.named_paths(config.env), *input_paths.named_paths(config.evaluation_env)}
    )


def _members(text: str) -> list[str]:
    return [path for path in _files_in(text) if Path(path).suffix.lower() in _CONFIG_SUFFIXES]


def _files_in(text: str) -> list[str]:
    """None if the folder is large, or holds the working directory."""
    root = _path(text)
    if not root.is_dir() or Path.cwd().is_relative_to(root.resolve()):
        return []
    entries = list(itertools.islice(_entries(root), MOST_ENTRIES + 1))
    if len(entries) > MOST_ENTRIES:
        return []
    return sorted(str(text / path.relative_to(root)) for path in entries if path.is_file())


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+.\deE_]+", text))


def _entries(folder: Path) -> Iterator[Path]:
    """Without what is hidden, what a link leads to, or a run."""
    if not os.access(folder, os.R_OK | os.X_OK) or (folder / RunManifest.filename).exists():
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            yield Path(entry)
            if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                yield from _entries(Path(entry))


def current_inputs(run: Run, outputs: Collection[str] = ()) -> dict[str, str]:
    """One that has turned out to be an output or a credential keeps its recorded checksum."""
    recorded, outputs = run.state.inputs, {*outputs, *run.state.outputs}
    return recorded | current(p for p in recorded if p not in outputs and not is_credential(p))
