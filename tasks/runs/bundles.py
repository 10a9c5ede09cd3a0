"""The user's folder as one archive, so that a pool runs the very code that was checked."""

import collections
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import pathspec

from rollyard.core.errors import InputError
from rollyard.envs.portable.sources import import_paths
from rollyard.infra.stores import Store
from rollyard.tasks.records.record import File, sha256

MOST_BYTES = 100 * 2**20
MOST_FILES = 20_000
IGNORE_FILE = ".rollyardignore"
_COPY = "rollyard-code-"
# Hidden files are where credentials live: .env, .aws, .git.
_NEVER = [".*", "__pycache__/", "/runs/", "/rollouts/"]


def pack(store: Store) -> bytes:
    """The working directory, less what is ignored. Equal files give equal bytes."""
    root, buffer = Path.cwd(), io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = json.dumps({"import_paths": import_paths()}).encode()
        listed = _within_limits(root, _files(root, store))
        sent = {root / name for name in listed}
        for name in listed:
            if (root / name).resolve() not in sent:  # a link to what must stay behind
                continue
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o755 if os.access(root / name, os.X_OK) else 0o644) << 16
            try:
                archive.writestr(entry, (root / name).read_bytes(), zipfile.ZIP_DEFLATED)
            except (OSError, UnicodeError) as error:
                raise InputError(f"Cannot send {name!r} to the pools: {error}.") from None
    return buffer.getvalue()


def names(bundle: bytes) -> list[str]:
    return zipfile.ZipFile(io.BytesIO(bundle)).namelist()


def extended(bundle: bytes | None, files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO(bundle or b"")
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = archive.comment or json.dumps({"import_paths": []}).encode()
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def save(bundle: bytes, folder: Store, below: str) -> File:
    file = File(path=f"{below}/{sha256(bundle)}.zip", sha256=sha256(bundle), size=len(bundle))
    folder.write(file.path, bundle)
    return file


@contextlib.contextmanager
def working_in(bundle: bytes | None) -> Iterator[None]:
    """Inside, the working directory is a copy of the bundle; without one, an empty folder."""
    search_path = list(sys.path)
    with tempfile.TemporaryDirectory(prefix=_COPY) as root, contextlib.chdir(root):
        if bundle:
            with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
                for entry in archive.infolist():
                    Path(archive.extract(entry)).chmod(entry.external_attr >> 16 & 0o755)
                paths = json.loads(archive.comment)["import_paths"]
            sys.path[:0] = [str(Path.cwd() / path) for path in paths]
        try:
            yield
        finally:
            sys.path[:] = search_path


def is_in_a_copy() -> bool:
    return Path.cwd().name.startswith(_COPY)


def _files(root: Path, store: Store) -> Iterator[str]:
    own = root / IGNORE_FILE
    lines = own.read_text(encoding="utf-8-sig").splitlines() if own.is_file() else []
    ignored = pathspec.GitIgnoreSpec.from_lines([*_NEVER, *lines])
    pending = [root]
    while pending:
        for path in _not_git_ignored(pending.pop()):
            name = str(path.relative_to(root))
            if ignored.match_file(name) or store.key_of(str(path)) is not None:
                continue
            if path.is_file():
                yield name
            elif path.is_dir() and not path.is_symlink() and (path / ".git").exists():
                pending.append(path)  # git lists another repository as one entry


def _not_git_ignored(folder: Path) -> list[Path]:
    """A `.gitignore` counts outside a repository too, so there git is lent an empty one."""
    listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard", "--exclude=.*"]
    with tempfile.TemporaryDirectory() as empty:
        if not any((above / ".git").exists() for above in [folder, *folder.parents]):
            _git(folder, "init", "--bare", empty)
            listing = [f"--git-dir={empty}", "--work-tree=.", *listing]
        return [folder / name for name in _git(folder, *listing).split("\0") if name]


def _git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, capture_output=True, timeout=30, check=True
        )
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
        if total > MOST_BYTES or len(listed) > MOST_FILES:
            largest = ", ".join(name for name, _ in sizes.most_common(3))
            raise InputError(
                f"{root} is too large to travel with a run: the limits are {MOST_BYTES >> 20} MiB "
                f"and {MOST_FILES:,} files. List what pools do not need in .gitignore or "
                f"{IGNORE_FILE}. Among the largest: {largest}."
            )
    return sorted(listed)
