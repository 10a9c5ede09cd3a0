"""A store on a local disk or on NFS."""

import contextlib
import errno
import io
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from rollyard.core.errors import InputError, StoreError
from rollyard.infra.stores.store import Listed, Outage, Readable, T

_TRANSIENT = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.ENOTCONN}
_MISCONFIGURED = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST}
_UNSUPPORTED = {errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EMLINK, errno.EXDEV}


class Directory:
    root = "/"

    def scan(self, key: str, consume: Callable[[Readable], T]) -> T | None:
        with _at(key) as path:
            try:
                source = path.open("rb")
            except (FileNotFoundError, NotADirectoryError):
                return None
            with source:
                return consume(source)

    def write(self, key: str, source: BinaryIO) -> None:
        with _at(key) as path, _staged(path, source) as staged:
            staged.replace(path)

    def create(self, key: str, data: bytes) -> bool:
        # Unlike a rename, a hard link fails if its name is taken, on NFS too.
        with _at(key) as path, _staged(path, io.BytesIO(data)) as staged:
            try:
                path.hardlink_to(staged)
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.EACCES, *_UNSUPPORTED):
                    raise
                raise InputError(
                    f"Cannot make a hard link in {path.parent}: {error.strerror}. A store needs "
                    "them, and mounted buckets and SMB shares have none. Name the bucket itself, "
                    "as s3://bucket/prefix, or use a disk or NFS."
                ) from error
            return True

    def names(self, folder: str, after: str = "", limit: int | None = None) -> list[str]:
        with _at(folder) as path:
            try:
                names = [child.name for child in path.iterdir()]
            except FileNotFoundError:
                return []
        return sorted(name for name in names if name > after and not name.startswith("."))[:limit]

    def files(self, folder: str, recursive: bool) -> list[Listed]:
        found = []
        with _at(folder) as path:
            for child in _walk(path, recursive):
                with contextlib.suppress(FileNotFoundError):  # gone since it was listed
                    if stat.S_ISREG((status := child.lstat()).st_mode):
                        key = str(child.relative_to(path))
                        found.append(Listed(key, status.st_size, status.st_mtime))
        return found

    def delete(self, key: str) -> None:
        with _at(key) as path, contextlib.suppress(FileNotFoundError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def signed_url(self, key: str, media_type: str, seconds: int) -> None:
        return None


@contextlib.contextmanager
def _at(key: str) -> Iterator[Path]:
    """The key's path, with whatever goes wrong there turned into one of our errors."""
    path = Path("/", key)
    try:
        _revalidate(path)
        yield path
    except OSError as error:
        message = f"Cannot use {path}: {error.strerror}."
        if error.errno in _TRANSIENT:
            raise Outage(message) from error
        if error.errno in _MISCONFIGURED:
            advice = "The store must be a directory that allows writing."
            raise InputError(f"{message} {advice}") from error
        raise StoreError(message) from error


def _revalidate(path: Path) -> None:
    """Makes a network file system ask its server about `path`.

    A client otherwise remembers for up to a minute that a name is missing, or a file's old size.
    """
    with contextlib.suppress(OSError):
        try:
            # NFS checks a folder that is opened, and forgets its names if the folder has changed.
            os.close(os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))
        except FileNotFoundError:
            _revalidate(path.parent)
        # FUSE looks a name up again before it is created. Linking a folder always fails after that.
        os.link(path.parent, path)


def _walk(folder: Path, recursive: bool) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        for name in [*folders, *files]:
            _revalidate(child := Path(parent, name))
            yield child
        if not recursive:
            return


@contextlib.contextmanager
def _staged(path: Path, source: BinaryIO) -> Iterator[Path]:
    """A hidden file beside `path` that holds `source` durably, ready to be given its name."""
    _make_folder(path.parent)
    staged = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with staged.open("xb") as file:
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
        yield staged
    finally:
        staged.unlink(missing_ok=True)
    _sync(path.parent)


def _make_folder(folder: Path) -> None:
    _revalidate(folder)
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
