"""A bundle: the user's folder as a zip archive, so that a pool runs the code that was checked."""

import collections
import contextlib
import io
import json
import logging
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from rollyard.core.errors import InputError
from rollyard.envs.input_paths import INDEX, SENT
from rollyard.envs.portable.source_files import import_paths
from rollyard.infra.stores import Store
from rollyard.tasks.dependencies import secret_files
from rollyard.tasks.dependencies.secret_files import IGNORE_FILE, MOST_BYTES, FileFilter
from rollyard.tasks.records.commits import File, read_file, sha256
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)
_MOST_FILES = 20_000
_MOST_NAMED = 30
_COPY = "rollyard-code-"
_OUTPUT_FOLDERS = ("runs", "rollouts")
_SCREENED = "screened"
"""A key in a bundle's comment: credentials were left out. Earlier releases kept them."""


def pack(store: Store) -> bytes:
    """Zip the working directory, less what is withheld. Equal files give equal bytes."""
    root, file_filter, buffer = Path.cwd(), FileFilter(), io.BytesIO()
    listed = _within_limits(root, _files(root, store, file_filter))
    withheld = _withheld(root, listed, file_filter)
    _warn_of_withheld(withheld, "what is sent to the pools")
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = _comment(import_paths())
        for name in (name for name in listed if name not in withheld):
            try:
                _add(archive, name, (root / name).read_bytes(), os.access(root / name, os.X_OK))
            except (OSError, UnicodeError) as error:
                raise InputError(f"Cannot send {name!r} to the pools: {error}.") from None
    return buffer.getvalue()


@contextlib.contextmanager
def naming_once() -> Iterator[None]:
    """Inside, a withheld file is warned of only once, however often the folder is packed."""
    told: set[str] = set()

    def is_news(record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in told
        told.add(record.getMessage())
        return is_new

    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def names(bundle: bytes) -> list[str]:
    return zipfile.ZipFile(io.BytesIO(bundle)).namelist()


def extended(bundle: bytes | None, files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO(bundle or b"")
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = archive.comment or _comment([])
        for name, data in files.items():
            _add(archive, name, data)
    return buffer.getvalue()


def save(bundle: bytes, folder: Store, below: str) -> File:
    """Store a bundle. A new copy of an earlier release's bundle leaves its credentials out."""
    if not _is_screened(bundle) and f"{sha256(bundle)}.zip" not in (folder / below).names():
        bundle = _without_credentials(bundle, (folder / below).uri)
    file = File.of(f"{below}/{sha256(bundle)}.zip", bundle)
    folder.write(file.path, bundle)
    return file


def bundle_of(run: Run) -> bytes | None:
    """Return the bundle that a run has stored, if it has one."""
    return read_file(run.folder, run.state.bundle) if run.state.bundle else None


@contextlib.contextmanager
def working_in(bundle: bytes | None) -> Iterator[None]:
    """Inside, the working directory is a copy of the bundle or, without one, an empty folder."""
    search_path = list(sys.path)
    with tempfile.TemporaryDirectory(prefix=_COPY) as root, contextlib.chdir(root):
        copy = Path.cwd()
        if bundle:
            with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
                for entry in archive.infolist():
                    Path(archive.extract(entry)).chmod(entry.external_attr >> 16 & 0o755)
                paths = json.loads(archive.comment)["import_paths"]
            sys.path[:0] = [str(copy / path) for path in paths]
        try:
            yield
        finally:
            sys.path[:] = search_path
            for name, module in list(sys.modules.items()):  # their files are about to go
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(copy)):
                    del sys.modules[name]


def is_in_a_copy() -> bool:
    """Whether this process works in the copy that `working_in` has made."""
    return Path.cwd().name.startswith(_COPY)


def _comment(paths: list[str]) -> bytes:
    return json.dumps({"import_paths": paths, _SCREENED: True}).encode()


def _add(archive: zipfile.ZipFile, name: str, data: bytes, is_executable: bool = False) -> None:
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (0o755 if is_executable else 0o644) << 16
    archive.writestr(entry, data, zipfile.ZIP_DEFLATED)


def _is_screened(bundle: bytes) -> bool:
    return _SCREENED in json.loads(zipfile.ZipFile(io.BytesIO(bundle)).comment)


def _without_credentials(bundle: bytes, destination: str) -> bytes:
    """Repack an earlier release's bundle. File modes are taken from the working directory."""
    file_filter, buffer, withheld = FileFilter(), io.BytesIO(), {}
    with zipfile.ZipFile(io.BytesIO(bundle)) as old, zipfile.ZipFile(buffer, "w") as new:
        new.comment = _comment(json.loads(old.comment)["import_paths"])
        for entry in old.infolist():
            name, data = entry.filename, old.read(entry)
            judged = Path(name).name if name.startswith(SENT) else name
            why = secret_files.why_content_is_credential(judged, data)
            why = why or file_filter.why_credential(name, False)
            if why and name != INDEX and not file_filter.is_allowed(name):
                withheld[name] = why
            else:
                new.writestr(entry, data)
    _warn_of_withheld(withheld, f"the copy of the code in {destination}")
    return buffer.getvalue()


def _withheld(root: Path, listed: list[str], file_filter: FileFilter) -> dict[str, str]:
    """Return the credentials, and the links to files that are not sent, each with the reason."""
    # Hidden files are never listed. They are judged only so that a warning names `.env`.
    hidden = [
        path.name
        for path in root.glob(".*")
        if path.is_file()
        and not any(file_filter.is_ignored(path, by) for by in (IGNORE_FILE, ".gitignore"))
    ]
    withheld = {
        name: why for name in {*listed, *hidden} if (why := file_filter.why_credential(name))
    }
    sent = {root / name for name in listed if name not in withheld}
    for name in listed:
        if (root / name).resolve() not in sent and not file_filter.is_allowed(name):
            withheld.setdefault(name, "it links to a file that is not sent")
    return withheld


def _warn_of_withheld(withheld: Mapping[str, str], place: str) -> None:
    if withheld:
        lines = [f"{name}: {why}." for name, why in sorted(withheld.items())]
        if len(lines) > _MOST_NAMED:
            lines[_MOST_NAMED:] = [f"and {len(lines) - _MOST_NAMED:,} more."]
        logger.warning(
            "Left out of %s:\n  %s\nTo send one after all, add a line such as !%s to %s. List it "
            "there without the ! to leave it out in silence.",
            *(place, "\n  ".join(lines), min(withheld), IGNORE_FILE),
        )


def _files(root: Path, store: Store, file_filter: FileFilter) -> Iterator[str]:
    """Yield the files that are not hidden or ignored, and those that a `!name` line asks for."""
    if lines := file_filter.allowing_lines(root):
        yield IGNORE_FILE  # so that the filter says the same in a copy of this folder
        asked = (Path(os.path.normpath(root / line.lstrip("/"))) for line in lines)
        inside = (path for path in asked if path.is_relative_to(root) and path.is_file())
        yield from (str(path.relative_to(root)) for path in inside)
    pending = [root]
    while pending:
        for path in _not_git_ignored(pending.pop()):
            name = path.relative_to(root)
            is_hidden = any(part.startswith(".") or part == "__pycache__" for part in name.parts)
            is_output = len(name.parts) > 1 and name.parts[0] in _OUTPUT_FOLDERS
            if is_hidden or is_output or store.key_of(str(path)) is not None:
                continue
            if file_filter.is_ignored(path):
                continue
            if path.is_file():
                yield str(name)
            elif path.is_dir() and not path.is_symlink() and (path / ".git").exists():
                pending.append(path)  # git lists another repository as one entry


def _not_git_ignored(folder: Path) -> list[Path]:
    """List what git does not ignore. Outside a repository, an empty one is made for that."""
    listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard", "--exclude=.*"]
    with tempfile.TemporaryDirectory() as empty:
        if not any((above / ".git").exists() for above in [folder, *folder.parents]):
            _git(folder, "init", "--bare", empty)
            listing = [f"--git-dir={empty}", "--work-tree=.", *listing]
        return [folder / name for name in _git(folder, *listing).split("\0") if name]


def _git(folder: Path, *arguments: str) -> str:
    command = ["git", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        cause = os.fsdecode(getattr(error, "stderr", None) or str(error)).strip()
        raise InputError(
            f"Sending {folder} to the pools needs git, which failed: {cause}"
        ) from None
    return os.fsdecode(done.stdout)


def _within_limits(root: Path, files: Iterator[str]) -> list[str]:
    sizes: collections.Counter[str] = collections.Counter()
    listed, total = set(), 0
    for name in files:
        size = (root / name).stat().st_size
        listed.add(name)
        sizes[name.partition("/")[0]] += size
        total += size
        if total > MOST_BYTES or len(listed) > _MOST_FILES:
            largest = ", ".join(name for name, _ in sizes.most_common(3))
            raise InputError(
                f"{root} is too large to travel with a run: the limits are {MOST_BYTES >> 20} MiB "
                f"and {_MOST_FILES:,} files. List what pools do not need in .gitignore or "
                f"{IGNORE_FILE}. Among the largest: {largest}."
            )
    return sorted(listed)
