"""JSON records with a format version and a checksum, and the files that they vouch for."""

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


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest(value: Any) -> str:
    """The checksum of a JSON value, whatever the order of its keys."""
    return sha256(json.dumps(value, sort_keys=True).encode())


def now() -> datetime:
    return datetime.now(UTC)


class Part(BaseModel):
    """Something that is stored inside a record."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", defer_build=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Record(Part):
    format: int = FORMAT
    time: datetime = Field(default_factory=now)

    def encode(self) -> bytes:
        content = self.model_dump(mode="json")
        # A NaN, which only a config can hold, has to be read back for the checksum to match.
        return strict_json.dumps(
            {**content, "sha256": digest(content)}, indent=1, nan="NaN"
        ).encode()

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
    path: str
    """Below the manifest's folder."""
    sha256: str
    size: int


class Manifest(Record):
    """Written last and only once: a folder counts as committed when this exists."""

    filename: ClassVar[str] = "manifest.json"
    files: dict[str, File] = {}


class Ref(TypedDict):
    """What steps hand each other: a committed folder, and the checksum of its manifest."""

    uri: str
    sha256: str


def read_file(folder: Store, file: File) -> bytes:
    data = folder.read(file.path)
    _require_whole(folder, file, None if data is None else sha256(data))
    return data or b""


def check_file(folder: Store, file: File, copy: Path | None = None) -> None:
    """Piece by piece, and into `copy` if that is given."""
    _require_whole(folder, file, folder.scan(file.path, lambda source: drain(source, copy)))


def _require_whole(folder: Store, file: File, checksum: str | None) -> None:
    if checksum != file.sha256:
        problem = "it is missing" if checksum is None else "it does not match its checksum"
        raise DamagedError(f"{folder.uri}/{file.path} is damaged: {problem}.")


M = TypeVar("M", bound=Manifest)


@dataclass(frozen=True)
class Stored(Generic[M]):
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
        with scratch_file() as path:
            check_file(self.folder, file, path)
            return array_trees.load_arrays(path)

    def verify(self) -> Self:
        for file in self.manifest.files.values():
            check_file(self.folder, file)
        return self


@dataclass(frozen=True)
class InMemory(Stored[M]):
    """With a copy of its files, which outlasts their removal from the store."""

    contents: dict[str, bytes] = field(repr=False)
    """A file that is damaged is left out, and raises when it is asked for."""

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
    """What is committed in the folder, if anything is."""
    data = folder.read(kind.filename)
    if data is None:
        return None
    return Stored(folder, kind.decode(data, f"{folder.uri}/{kind.filename}"), sha256(data))


def load(folder: Store, kind: type[M], checksum: str | None = None) -> Stored[M]:
    """What has to be committed in the folder."""
    stored = find(folder, kind)
    if stored is None or checksum not in (None, stored.sha256):
        problem = "it is missing" if stored is None else "it is not the one that was committed"
        raise DamagedError(f"{folder.uri}/{kind.filename} is damaged: {problem}.")
    return stored


def write_files(
    folder: Store, contents: Mapping[str, "bytes | Arrays"], below: str = ""
) -> dict[str, File]:
    """Arrays become a safetensors file."""
    files = {}
    for name, content in contents.items():
        path = f"{below}/{name}" if below else name
        with encoded(content) as (data, checksum, size):
            folder.write(path, data)
        files[name] = File(path=path, sha256=checksum, size=size)
    return files


def commit(folder: Store, manifest: M) -> Stored[M]:
    """Commit the folder. If another writer was first, theirs stands, and is returned."""
    data = manifest.encode()
    if folder.create(manifest.filename, data):
        return Stored(folder, manifest, sha256(data))
    return load(folder, type(manifest))


class Link(Part):
    """A committed folder of the run, and its manifest's checksum."""

    path: str
    sha256: str


LARGE = 64 * 2**20
_PIECE = 2**20


@contextlib.contextmanager
def scratch_file() -> Iterator[Path]:
    with _in_scratch():
        folder = tempfile.TemporaryDirectory(prefix="rollyard-file-")
    with folder:
        yield Path(folder.name, "file")


@contextlib.contextmanager
def encoded(content: "bytes | Arrays") -> Iterator[tuple[bytes | Path, str, int]]:
    """What to write, its checksum and its size."""
    from rollyard.tasks.records import array_trees

    if isinstance(content, bytes) or sum(array.nbytes for array in content.values()) < LARGE:
        data = content if isinstance(content, bytes) else array_trees.pack_arrays(content)
        yield data, hashlib.sha256(data).hexdigest(), len(data)
        return
    with scratch_file() as path:
        with _in_scratch():
            array_trees.save_arrays(content, path)
        with path.open("rb") as file:
            checksum = drain(file)
        yield path, checksum, path.stat().st_size


def drain(source: Readable, copy: Path | None = None) -> str:
    """The checksum of all that is read."""
    checksum = hashlib.sha256()
    with copy.open("wb") if copy else contextlib.nullcontext() as sink:
        while piece := source.read(_PIECE):
            checksum.update(piece)
            if sink:
                with _in_scratch():
                    sink.write(piece)
                    sink.flush()
    return checksum.hexdigest()


@contextlib.contextmanager
def _in_scratch() -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise StoreError(
            f"A large file cannot pass through the temporary folder: {error}. Set TMPDIR to one "
            "with more room."
        ) from None
