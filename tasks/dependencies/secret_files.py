"""Deciding which of the user's files may be stored or sent to a pool, and which are secret.

The decision goes by a file's name, mode and content. A `!name` line in `.rollyardignore` overrides
it.
"""

import codecs
import contextlib
import functools
import io
import itertools
import os
import re
import subprocess
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePath

import pathspec

from rollyard.core import secret_detection
from rollyard.core.secret_detection import Syntax

IGNORE_FILE = ".rollyardignore"
MOST_BYTES = 100 * 2**20
"""The size limit of a bundle. A larger file is never sent, so it is not searched either."""
_MOST_OF_A_MEMBER = 2**16
_SOURCE = re.compile(
    r"\.(py[iwx]?|pxd|ipynb|[ch](pp|xx)?|cc|cu|cs|go|java|jl|[jt]sx?|kt|lua|m|r|rb|rs|scala|gd)$"
)
_SETTINGS = re.compile(
    r"\.(ya?ml|json[5c]?|toml|xml|ini|cfg|conf|config|cnf|properties|gin|tf|(ba|z)?sh|sbatch|bat)$"
    r"|^(dockerfile|makefile|config|env)\b"
)
_NAMED_FREELY = re.compile(
    r"\.(png|jpe?g|gif|bmp|svg|mp4|wav|ogg|obj|stl|urdf|np[yz]|onnx|safetensors|pth?|so|md|rst)$"
    r"|^py\.typed$"
)
_CREDENTIAL_FILE = re.compile(
    r"\.(env|pem|key|p8|p12|pfx|jks|keystore|ppk|kdbx|keytab|ovpn|tfstate|tfvars)"
    r"(\.(bak|backup|old|orig|local|prod|production|dev|staging|txt)|~)?$"
    r"|^\.env\b|^id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub$)|^[._]?(netrc|pgpass|htpasswd|s3cfg|pypirc)\b"
)
_CREDENTIAL_WORDS = re.compile(
    r"credential|kubeconfig|service_?account|client_secret"
    r"|(^|_)(secrets|creds|passwords?|passwd)(_|$)|(^|_)secret$|^(token|key)$"
)
_TOKEN_FILE = re.compile(r"_token$")
_SIGN_IN_FILE = re.compile(r"(^|_)(o?auth|tokens?|session|login)(_|$)")
_CREDENTIAL_FOLDERS = ("secret", "secrets", "credentials", "creds", "passwords")
_BY_NAME = "its name suggests a credential"


def remedy(path: str | Path) -> str:
    """Return the sentence that says how to send a withheld file after all."""
    written, here = absolute(path), Path.cwd()
    line = written.relative_to(here) if written.is_relative_to(here) else path
    return f"Or, to store and send it as it is, add the line !{line} to {IGNORE_FILE}."


class FileFilter:
    """Judges files by the working directory's ignore files, each of which it reads once."""

    def __init__(self) -> None:
        self._here = Path.cwd()
        self._lines = functools.cache(_lines_of)
        self._spec = functools.cache(
            lambda file: pathspec.GitIgnoreSpec.from_lines(self._lines(file))
        )

    def why_withheld(self, path: str | Path, by_content: bool = True) -> str | None:
        """Say why a file has to stay on this machine, or return None if it may leave.

        Without `by_content`, an ordinary file that has a password in it may leave.
        """
        return self.why_excluded(path) or self.why_credential(path, by_content)

    def why_excluded(self, path: str | Path) -> str | None:
        """Say why, if the file or its link target is hidden or ignored."""
        if self.is_allowed(path):
            return None
        for place in _with_link_target(path):
            if any(part.startswith(".") for part in self._unshared_part(place).parts):
                return "it is hidden"
            if self.is_ignored(place):
                return f"{IGNORE_FILE} lists it"
            if self.is_ignored(place, ".gitignore") and not _is_tracked(place):
                return "git ignores it"
        return None

    def why_credential(self, path: str | Path, by_content: bool = True) -> str | None:
        """Say why, if the file or its link target looks like a credential or holds one."""
        if self.is_allowed(path):
            return None
        places = _with_link_target(path)
        try:
            status = places[-1].stat()
            is_read = by_content and places[-1].is_file() and status.st_size <= MOST_BYTES
            data = places[-1].read_bytes() if is_read else b""
        except OSError:
            return None  # whoever goes on to read it reports that
        for place in places:
            is_inside = place.is_relative_to(self._here)
            name = PurePath(*self._unshared_part(place).parts[0 if is_inside else -2 :])
            if reason := why_content_is_credential(name, data):
                return reason
        is_program = status.st_mode & 0o100 and data.startswith((b"#!", b"\x7fELF"))
        is_private = not status.st_mode & 0o044 and not is_program and self._modes_are_meaningful
        return "only its owner may read it" if is_private else None

    def is_allowed(self, path: str | Path) -> bool:
        """Whether a `!name` line spells the file's name. `!*.json` allows nothing."""
        written = absolute(path)
        for folder in dict.fromkeys([self._here, *_folders_above(written)]):
            for line in self.allowing_lines(folder):
                is_bare = line == written.name and written.is_relative_to(folder)
                meant = {Path(line).expanduser(), Path(line.lstrip("/"))} if not is_bare else ()
                if is_bare or written in (Path(os.path.normpath(folder / one)) for one in meant):
                    return True
        return False

    def allowing_lines(self, folder: Path) -> list[str]:
        """Return the `!name` lines of the folder's `.rollyardignore`, without the `!`."""
        lines = (line.strip() for line in self._lines(folder / IGNORE_FILE))
        return [line[1:].strip() for line in lines if re.match(r"!(?!~[^/])", line)]

    def is_ignored(self, path: Path, by: str = IGNORE_FILE) -> bool:
        """Whether an ignore file lists the path. As in git, the nearest match decides."""
        for folder in _folders_above(path):
            if self._lines(folder / by):
                verdict = self._spec(folder / by).check_file(path.relative_to(folder)).include
                if verdict is not None:
                    return verdict
        return False

    def _unshared_part(self, place: Path) -> Path:
        """Return the part of a path that the working directory does not share."""
        return place.relative_to(os.path.commonpath([place, self._here]))

    @functools.cached_property
    def _modes_are_meaningful(self) -> bool:
        """False if the user's umask makes every file private, or did so for most of the code."""
        with tempfile.TemporaryDirectory() as folder:
            (new := Path(folder, "new")).touch()
            if not new.stat().st_mode & 0o044:
                return False
        for pattern in ("*.py", "[!.]*/*.py", "[!.]*/*/*.py"):
            sources = filter(Path.is_file, itertools.islice(self._here.glob(pattern), 100))
            if shared := [bool(source.stat().st_mode & 0o044) for source in sources]:
                return 2 * sum(shared) >= len(shared)
        return True


def why_content_is_credential(name: str | PurePath, data: bytes) -> str | None:
    """Judge by name and content alone, as for a stored copy. Archives are searched too."""
    path = PurePath(name)
    if reason := _why_one_file(path, data):
        return reason
    with contextlib.suppress(Exception):  # a damaged or encrypted archive is a file like any other
        for member, content in _archive_members(path.name.lower(), data):
            if reason := _why_one_file(PurePath(member), content):
                return f"it contains {member} ({reason})"
    return None


def is_key_file(text: str) -> bool:
    """Whether a file exists only to hold a credential, so that replacing it changes no result."""
    path = expand_home(text)
    if not path.is_file():
        return False
    if why_content_is_credential(path.name, b""):
        return True
    is_small = path.stat().st_size < 8192 and os.access(path, os.R_OK)
    content = path.read_text("utf-8", "replace").strip() if is_small else ""
    if not content or re.fullmatch(r"[-+.\deE_]+", content):  # a number
        return False
    words = secret_detection.words_of(path.stem)
    if _TOKEN_FILE.search(words) and not re.search(r"[\s,]", content):
        return True
    if _SIGN_IN_FILE.search(words) and secret_detection.secrets_in(content, Syntax.SETTINGS):
        return True
    return content.startswith("-----BEGIN") or secret_detection.looks_random(content)


def _archive_members(name: str, data: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the first bytes of each file in a zip or tar archive."""
    if name.endswith(".zip"):
        with zipfile.ZipFile(io.BytesIO(data)) as zipped:
            for entry in zipped.infolist():
                with zipped.open(entry) as member:
                    yield entry.filename, member.read(_MOST_OF_A_MEMBER)
    elif re.search(r"\.(tar(\.\w+)?|tgz)$", name):
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            for info in tar:
                if info.isfile() and (file := tar.extractfile(info)):
                    yield info.name, file.read(_MOST_OF_A_MEMBER)


def _why_one_file(path: PurePath, data: bytes) -> str | None:
    lowered, stem = path.name.lower(), secret_detection.words_of(path.stem)
    is_source = bool(_SOURCE.search(lowered))
    is_named_freely = is_source or _NAMED_FREELY.search(lowered)
    if not is_named_freely and (
        _CREDENTIAL_FILE.search(lowered)
        or _CREDENTIAL_WORDS.search(stem)
        or secret_detection.always_names_a_secret(stem)
        or any(folder.lower() in _CREDENTIAL_FOLDERS for folder in path.parts[:-1])
    ):
        return _BY_NAME
    text = _decoded(data)
    # `keys.json` and `door_key.txt` are a game's, unless they hold something like a generated key.
    may_be_one = re.search(r"(^|_)(key|token|secret)s?(_|$)", f"{path.parent.name}_{stem}".lower())
    is_small = len(text) < 8192 and not is_named_freely
    words = re.split(r"[\s\"',:]", text) if may_be_one and is_small else []
    if any(map(secret_detection.looks_random, words)):
        return _BY_NAME
    if lowered.endswith((".csv", ".tsv")):
        header, _, rows = text.partition("\n")
        columns = re.split(r"[,;\t]", header[:10_000])
        if rows.strip() and any(map(secret_detection.always_names_a_secret, columns)):
            return "it has a column of passwords or tokens"
    syntax = Syntax.SETTINGS if _SETTINGS.search(lowered) else Syntax.PROSE
    if found := secret_detection.secrets_in(text, Syntax.SOURCE if is_source else syntax):
        line = text.count("\n", 0, found[0].start) + 1
        is_key = text.startswith("-----BEGIN", found[0].start)
        return f"line {line} holds {'a private key' if is_key else 'a password or token'}"
    return None


def expand_home(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)


def absolute(path: str | Path) -> Path:
    """Return the absolute path without `~` and `..`, and without following links."""
    return Path(os.path.abspath(expand_home(path)))  # noqa: PTH100 (Path's follows links)


def _with_link_target(path: str | Path) -> list[Path]:
    """Return the absolute path and, if that differs, the path that its links lead to."""
    written = absolute(path)
    return list(dict.fromkeys([written, Path(os.path.realpath(written))]))


def _folders_above(path: Path) -> Iterator[Path]:
    """Yield the parents, up to the repository's root or else the working directory."""
    folders = list(path.parents)
    roots = [folder for folder in folders if os.path.exists(folder / ".git")]  # noqa: PTH110
    here = Path.cwd()
    for folder in folders:
        yield folder
        is_project = here not in folders or here.is_relative_to(folder)
        if is_project and (folder in roots or (folder == here and not roots)):
            return


def _lines_of(file: Path) -> list[str]:
    try:
        return _decoded(file.read_bytes()).splitlines()
    except OSError:
        return []


def _decoded(data: bytes) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", "replace")


def _is_tracked(path: Path) -> bool:
    """Whether git tracks the file, and so does not ignore it. False if git is not installed."""
    command = ["git", "--literal-pathspecs", "ls-files", "--error-unmatch", "--", path.name]
    try:
        done = subprocess.run(command, cwd=path.parent, capture_output=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return False
    return done.returncode == 0
