"""Finds a policy that is only played: a snapshot's REF, a `module:callable`, or an ONNX file."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from rollyard.agents.nn.sampling import RandomPolicy
from rollyard.core.errors import InputError, RollyardError
from rollyard.core.libraries import require_extra
from rollyard.core.player_names import RANDOM, names_a_callable, names_an_onnx_file
from rollyard.core.protocols import Arrays, BatchPolicy
from rollyard.envs.joint_policy import AgentType, JointPolicy, free_agents
from rollyard.envs.portable.builder import search_working_directory
from rollyard.envs.portable.checksums import checksum
from rollyard.envs.portable.main_code import PREFIX, MainCode
from rollyard.envs.portable.source_files import sources_of
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.config.loading import validate
from rollyard.tasks.players.callable_policy import CallablePolicy, find_controller
from rollyard.tasks.records.commits import Stored, digest, sha256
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
        return CallableSource(name)
    return SnapshotSource.of(name, find_snapshot(name, store))


def main_code_of_policy(name: str) -> MainCode:
    """The part of a controller that is in the running script or notebook. Other policies have none.

    Its variables are in no `PolicySource.checksum`, since playing may change them.
    """
    is_in_main = name.startswith(PREFIX) and names_a_callable(name)
    return MainCode({name.removeprefix(PREFIX): find_controller(name)} if is_in_main else {})


@dataclass(frozen=True)
class SnapshotSource:
    name: str
    snapshot: Snapshot
    weights: Arrays

    @classmethod
    def of(cls, name: str, snapshot: Stored[Snapshot]) -> Self:
        return cls(name, snapshot.manifest, snapshot.verify().arrays(WEIGHTS))

    @property
    def checksum(self) -> str:
        return self.snapshot.files[WEIGHTS].sha256

    @functools.cached_property
    def deterministic(self) -> bool:
        return validate(self.snapshot.config).evaluate.deterministic

    def policy(self, spaces: Spaces, action_repeat: int) -> BatchPolicy:
        config, own = validate(self.snapshot.config), Spaces.from_description(self.snapshot.spaces)
        if spaces.agents and not own.agents:
            return _for_each_agent(self, spaces)
        spaces.require_same(own, self.name)
        if own.agents and (untrained := set(own.agents.fixed).intersection(free_agents(spaces))):
            raise InputError(f"{min(untrained)} had a fixed player in the training of {self.name}.")
        if (trained := config.env.action_repeat) != action_repeat:
            raise InputError(f"{self.name} was trained with env.action_repeat={trained}. Set that.")
        if config.evaluator:
            raise InputError(f"{self.name} acts only once it has been adapted to a task.")
        if own.version < spaces.version and spaces.wants_normalized_observations:
            raise InputError(f"{self.name} needs a NormalizeObservation, which new runs take out.")
        return config.agent.policy(own, self.weights)


@dataclass(frozen=True)
class CallableSource:
    name: str
    found: Callable[..., Any] | None = None
    """The callable itself, for a process that could not look its name up."""
    deterministic = True

    @property
    def checksum(self) -> str:
        search_working_directory()
        in_main = main_code_of_policy(self.name)
        files = sources_of([self.name.partition(":")[0]], in_main.modules).files
        found = {key: checksum(path) for key, path in files.items()} | in_main.checksums()
        return digest(found) if found else ""

    def policy(self, spaces: Spaces, action_repeat: int) -> BatchPolicy:
        if spaces.agents:
            return _for_each_agent(self, spaces)
        return CallablePolicy(self.name, spaces, self.found)


@dataclass(frozen=True)
class _OnnxSource:
    name: str
    model: bytes
    deterministic = True

    @property
    def checksum(self) -> str:
        return sha256(self.model)

    def policy(self, spaces: Spaces, action_repeat: int) -> BatchPolicy:
        from rollyard.tasks.players.onnx_policy import OnnxPolicy

        if spaces.agents:
            return _for_each_agent(self, spaces)
        return OnnxPolicy(self.name, self.model, spaces, action_repeat)


class RandomSource:
    checksum, deterministic = RANDOM, False

    def policy(self, spaces: Spaces, action_repeat: int) -> BatchPolicy:
        return RandomPolicy(spaces)


def _for_each_agent(source: PolicySource, spaces: Spaces) -> JointPolicy:
    """A policy of one agent, in each seat that has no other player."""
    seats = [AgentType(spaces, [agent]) for agent in free_agents(spaces)]
    return JointPolicy([(seat, source.policy(seat.spaces, 1)) for seat in seats])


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
