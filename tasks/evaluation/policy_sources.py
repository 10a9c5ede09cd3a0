"""Finds a policy that is only played: a snapshot's REF, a `module:callable`, or an ONNX file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rollyard.core.errors import InputError, RollyardError
from rollyard.core.libraries import require_extra
from rollyard.core.protocols import Arrays, BatchPolicy
from rollyard.envs.portable.builder import search_working_directory
from rollyard.envs.portable.checksums import checksum
from rollyard.envs.portable.main_code import PREFIX, MainCode
from rollyard.envs.portable.source_files import sources_of
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.config.gate import names_a_callable, names_an_onnx_file
from rollyard.tasks.config.loading import validate
from rollyard.tasks.evaluation.callable_policy import CallablePolicy, find_controller
from rollyard.tasks.records.commits import digest, sha256
from rollyard.tasks.records.manifests import WEIGHTS, Snapshot
from rollyard.tasks.runs.lookup import find_snapshot


class PolicySource(Protocol):
    """All that a policy is made from. It needs no store, and can be sent to other ranks."""

    @property
    def checksum(self) -> str:
        """Of the weights, the model or the source code."""

    @property
    def deterministic(self) -> bool:
        """Whether the policy is meant to take its likeliest action."""

    def policy(self, spaces: Spaces, action_repeat: int) -> BatchPolicy:
        """Raises InputError if it does not fit the spaces. `action_repeat` is the environment's."""


def find_policy_source(name: str, store: Store) -> PolicySource:
    if names_an_onnx_file(name):
        return _OnnxSource(name, _read_onnx(name))
    if names_a_callable(name):
        return _CallableSource(name)
    snapshot = find_snapshot(name, store).verify()
    return _SnapshotSource(name, snapshot.manifest, snapshot.arrays(WEIGHTS))


def main_code_of_policy(name: str) -> MainCode:
    """The part of a controller that is in the running script or notebook. Other policies have none.

    Its variables are in no `PolicySource.checksum`, since playing may change them.
    """
    is_in_main = name.startswith(PREFIX) and names_a_callable(name)
    return MainCode({name.removeprefix(PREFIX): find_controller(name)} if is_in_main else {})


@dataclass(frozen=True)
class _SnapshotSource:
    name: str
    snapshot: Snapshot
    weights: Arrays

    @property
    def checksum(self) -> str:
        return self.snapshot.files[WEIGHTS].sha256

    @property
    def deterministic(self) -> bool:
        return validate(self.snapshot.config).evaluate.deterministic

    def policy(self, spaces: Spaces, action_repeat: int) -> BatchPolicy:
        config, own = validate(self.snapshot.config), Spaces.from_description(self.snapshot.spaces)
        spaces.require_same(own, self.name)
        if (trained := config.env.action_repeat) != action_repeat:
            raise InputError(f"{self.name} was trained with env.action_repeat={trained}. Set that.")
        if config.evaluator:
            raise InputError(f"{self.name} acts only once it has been adapted to a task.")
        if own.version < spaces.version and spaces.wants_normalized_observations:
            raise InputError(f"{self.name} needs a NormalizeObservation, which new runs take out.")
        return config.agent.policy(own, self.weights)


@dataclass(frozen=True)
class _CallableSource:
    name: str
    deterministic = True

    @property
    def checksum(self) -> str:
        search_working_directory()
        in_main = main_code_of_policy(self.name)
        files = sources_of([self.name.partition(":")[0]], in_main.modules).files
        found = {key: checksum(path) for key, path in files.items()} | in_main.checksums()
        return digest(found) if found else ""

    def policy(self, spaces: Spaces, action_repeat: int) -> BatchPolicy:
        return CallablePolicy(self.name, spaces)


@dataclass(frozen=True)
class _OnnxSource:
    name: str
    model: bytes
    deterministic = True

    @property
    def checksum(self) -> str:
        return sha256(self.model)

    def policy(self, spaces: Spaces, action_repeat: int) -> BatchPolicy:
        from rollyard.tasks.evaluation.onnx_policy import OnnxPolicy

        return OnnxPolicy(self.name, self.model, spaces, action_repeat)


def _read_onnx(name: str) -> bytes:
    """Return the model, with any weights that a local file keeps in other files."""
    require_extra("onnx", "An ONNX model", "onnx", "onnxruntime")
    import onnx

    if "://" in name:
        folder, _, key = name.rpartition("/")
        if (model := open_store(folder).read(key)) is None:
            raise InputError(f"There is no file {name}.")
        return model
    try:
        return bytes(onnx.load(Path(name).expanduser()).SerializeToString())
    except RollyardError:
        raise
    except Exception as error:  # of the file system, protobuf or onnx
        raise InputError(f"Cannot read {name} as an ONNX model: {error}.") from None
