"""Checksummed records and files, and committing a folder of them to a store.

A writer uploads a folder's files with `write_files`, and then creates its manifest with `commit`. A
reader opens the folder with `find` or `load`, and checks each file against the manifest.
"""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_snake
from safetensors import SafetensorError
from typing_extensions import TypedDict

from rollyard.core import strict_json
from rollyard.core.errors import DamagedError, InputError, StoreError
from rollyard.infra.stores import Store
from rollyard.infra.stores.store import Readable

if TYPE_CHECKING:
    from rollyard.core.protocols import Arrays

FORMAT = 5
"""The version of the stored format that this release writes, and the newest that it reads."""
LARGE = 64 * 2**20
"""Arrays of this many bytes pass through a temporary file, so memory never holds them twice."""
_PIECE = 2**20


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest(value: Any) -> str:
    """Return the checksum of a JSON value, whatever the order of its keys."""
    return sha256(json.dumps(value, sort_keys=True).encode())


def now() -> datetime:
    return datetime.now(UTC)


class Part(BaseModel):
    """A frozen value that is stored inside a record."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", defer_build=True)

    def but(self, **changes: Any) -> Self:
        """Return a copy with these fields changed."""
        return self.model_copy(update=changes)


class Record(Part):
    """A JSON file that holds its format version and its own checksum."""

    format: int = FORMAT
    time: datetime = Field(default_factory=now)

    def encode(self) -> bytes:
        content = self.model_dump(mode="json")
        content["sha256"] = digest(content)
        # A NaN, which only a config can hold, has to be read back for the checksum to match.
        return strict_json.dumps(content, indent=1, nan="NaN").encode()

    @classmethod
    def decode(cls, data: bytes, uri: str) -> Self:
        try:
            content = json.loads(data)
            if content.pop("sha256") != digest(content):
                raise ValueError("checksum")
            if content["format"] > FORMAT:
                raise InputError(
                    f"{uri} has format {content['format']}, and this Rollyard reads up to "
                    f"{FORMAT}. Upgrade Rollyard."
                )
            return cls.model_validate(content)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            kind = to_snake(cls.__name__).replace("_", " ")
            raise DamagedError(f"{uri} is damaged: it is not a valid {kind}.") from None


class File(Part):
    """A stored file, with its checksum and size."""

    path: str
    """The path below the folder of the record that names the file."""
    sha256: str
    size: int

    @classmethod
    def of(cls, path: str, data: bytes) -> Self:
        return cls(path=path, sha256=sha256(data), size=len(data))


class Link(Part):
    """A committed folder below a run's or a model's folder, with its manifest's checksum."""

    path: str
    sha256: str


class Manifest(Record):
    """The record that commits a folder. It is written last, and only once."""

    filename: ClassVar[str] = "manifest.json"
    files: dict[str, File] = {}


class Ref(TypedDict):
    """A committed folder's URI and its manifest's checksum, as one step passes them to the next."""

    uri: str
    sha256: str


def read_file(folder: Store, file: File) -> bytes:
    data = folder.read(file.path)
    _require_whole(folder, file, None if data is None else sha256(data))
    return data or b""


def check_file(folder: Store, file: File, copy: Path | None = None) -> None:
    """Verify a file piece by piece, and write it to `copy` if that is given."""
    checksum = folder.scan(file.path, lambda source: _stream_checksum(source, copy))
    _require_whole(folder, file, checksum)


def _require_whole(folder: Store, file: File, checksum: str | None) -> None:
    if checksum != file.sha256:
        problem = "it is missing" if checksum is None else "it does not match its checksum"
        raise DamagedError(f"{folder.uri}/{file.path} is damaged: {problem}.")


M = TypeVar("M", bound=Manifest)


@dataclass(frozen=True)
class Stored(Generic[M]):
    """A committed folder, with its manifest and the manifest's checksum."""

    folder: Store
    manifest: M
    sha256: str

    @property
    def ref(self) -> Ref:
        return Ref(uri=self.folder.uri, sha256=self.sha256)

    def read(self, name: str) -> bytes:
        return read_file(self.folder, self.manifest.files[name])

    def arrays(self, name: str) -> "Arrays":
        from rollyard.tasks.records import array_trees

        file = self.manifest.files[name]
        if file.size < LARGE:
            return array_trees.unpack_arrays(self.read(name))
        with _temporary_file() as path:
            check_file(self.folder, file, path)
            return array_trees.load_arrays(path)

    def verify(self) -> Self:
        for file in self.manifest.files.values():
            check_file(self.folder, file)
        return self


@dataclass(frozen=True)
class InMemory(Stored[M]):
    """A committed folder with a copy of its files, which outlasts their removal from the store."""

    contents: dict[str, bytes] = field(repr=False)
    """The files by name. A damaged file is left out, and raises when it is read."""

    @property
    def is_whole(self) -> bool:
        return self.contents.keys() == self.manifest.files.keys()

    def read(self, name: str) -> bytes:
        return self.contents[name] if name in self.contents else super().read(name)

    def arrays(self, name: str) -> "Arrays":
        from rollyard.tasks.records import array_trees

        return array_trees.unpack_arrays(self.read(name))

    def verify(self) -> Self:
        return self if self.is_whole else super().verify()


def in_memory(stored: Stored[M]) -> InMemory[M]:
    contents = {}
    for name in stored.manifest.files:
        with contextlib.suppress(DamagedError):
            contents[name] = stored.read(name)
    return InMemory(stored.folder, stored.manifest, stored.sha256, contents)


def find(folder: Store, kind: type[M]) -> Stored[M] | None:
    """Return the committed folder, or None if it has no manifest."""
    data = folder.read(kind.filename)
    if data is None:
        return None
    return Stored(folder, kind.decode(data, f"{folder.uri}/{kind.filename}"), sha256(data))


def load(folder: Store, kind: type[M], checksum: str | None = None) -> Stored[M]:
    """Return the committed folder. Raises DamagedError if its manifest is missing or differs."""
    stored = find(folder, kind)
    if stored is None or checksum not in (None, stored.sha256):
        problem = "it is missing" if stored is None else "it is not the one that was committed"
        raise DamagedError(f"{folder.uri}/{kind.filename} is damaged: {problem}.")
    return stored


def write_files(
    folder: Store, contents: Mapping[str, "bytes | Arrays"], below: str = ""
) -> dict[str, File]:
    """Upload the files for a manifest. Arrays are written as safetensors."""
    files = {}
    for name, content in contents.items():
        path = f"{below}/{name}" if below else name
        with _encoded(content) as (data, checksum, size):
            folder.write(path, data)
        files[name] = File(path=path, sha256=checksum, size=size)
    return files


def commit(folder: Store, manifest: M) -> Stored[M]:
    """Create the folder's manifest. If another writer was first, return that writer's."""
    data = manifest.encode()
    if folder.create(manifest.filename, data):
        return Stored(folder, manifest, sha256(data))
    return load(folder, type(manifest))


@contextlib.contextmanager
def _temporary_file() -> Iterator[Path]:
    with _reporting_full_disk():
        folder = tempfile.TemporaryDirectory(prefix="rollyard-file-")
    with folder:
        yield Path(folder.name, "file")


@contextlib.contextmanager
def _encoded(content: "bytes | Arrays") -> Iterator[tuple[bytes | Path, str, int]]:
    """Yield the bytes or the file to upload, with the checksum and the size."""
    from rollyard.tasks.records import array_trees

    if isinstance(content, bytes) or sum(array.nbytes for array in content.values()) < LARGE:
        data = content if isinstance(content, bytes) else array_trees.pack_arrays(content)
        yield data, sha256(data), len(data)
        return
    with _temporary_file() as path:
        with _reporting_full_disk():
            array_trees.save_arrays(content, path)
        with path.open("rb") as file:
            checksum = _stream_checksum(file)
        yield path, checksum, path.stat().st_size


def _stream_checksum(source: Readable, copy: Path | None = None) -> str:
    """Read `source` to its end, into `copy` if that is given, and return its checksum."""
    checksum = hashlib.sha256()
    with copy.open("wb") if copy else contextlib.nullcontext() as sink:
        while piece := source.read(_PIECE):
            checksum.update(piece)
            if sink:
                with _reporting_full_disk():
                    sink.write(piece)
                    sink.flush()
    return checksum.hexdigest()


@contextlib.contextmanager
def _reporting_full_disk() -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise StoreError(
            f"A large file cannot pass through the temporary folder: {error}. Set TMPDIR to one "
            "with more room."
        ) from None
