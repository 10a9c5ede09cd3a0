"""Players that Rollyard has not trained: a `module:callable` controller, or an ONNX file."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
from pydantic import Field

from rollyard.agents.capabilities import TakesMixedActions, TrainsSeveralAgents
from rollyard.agents.config import AgentConfig
from rollyard.core.errors import InputError
from rollyard.core.player_names import names_a_callable
from rollyard.core.protocols import Array, Arrays, BatchPolicy
from rollyard.envs.module_reload import is_outdated
from rollyard.envs.portable import file_accesses
from rollyard.envs.portable.source_files import sources_of
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.config.loading import Source, combine, validate
from rollyard.tasks.config.merging import merged
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.secret_files import is_key_file
from rollyard.tasks.players.callable_policy import find_controller
from rollyard.tasks.players.policy_sources import (
    PolicySource,
    find_policy_source,
    main_code_of_policy,
)
from rollyard.tasks.records.commits import File, Stored, digest
from rollyard.tasks.records.manifests import WEIGHTS, Snapshot
from rollyard.tasks.records.scores import Score

_OF_TRAINING = ("agent", "steps", "init_from", "prefill", "train", "stop", "sweep", "search")


@dataclass(frozen=True)
class ExternalPlayer:
    name: str
    source: PolicySource
    sha256: str
    """Of the ONNX model, or of the controller's code and variables. Empty if it has no source."""

    @classmethod
    def find(cls, name: str, store: Store) -> Self:
        source = find_policy_source(name, store)
        if names_a_callable(name):
            _log_of(name).build(find_controller, name)
            modules = list(sys.modules.values())
            loaded = {getattr(module, "__dict__", {}).get("__file__") for module in modules}
            _require_current(name, [p for p in _sources(name) if p in loaded and is_outdated(p)])
        if variables := main_code_of_policy(name).variable_checksums():
            return cls(name, source, digest([source.checksum, variables]))
        return cls(name, source, source.checksum)

    @property
    def is_controller(self) -> bool:
        return names_a_callable(self.name)

    def policy(self, spaces: Spaces, action_repeat: int) -> BatchPolicy:
        policy = self.source.policy(spaces, action_repeat)
        return _LoggedPolicy(policy, _log_of(self.name)) if self.is_controller else policy

    def files(self) -> dict[str, str]:
        """Checksums of the files that a controller has read, such as another library's weights."""
        if not self.is_controller:
            return {}
        log = _log_of(self.name)
        _require_current(self.name, log.outdated())
        read = log.report(_sources(self.name))["read"]
        return {path: read[path][-1] for path in sorted(read) if not is_key_file(path)}

    def config(self, sources: Sequence[Source]) -> RunConfig:
        """A run's config, less what is for training."""
        given = {key: value for key, value in combine(sources).items() if key not in _OF_TRAINING}
        if not given.get("env"):
            raise InputError(
                f"{self.name} has no environment of its own. Add a preset, a config file or "
                "env.id=ID."
            )
        return validate(merged(given, {"agent": PlayerAgent(player=self), "steps": 10**9}))


class PlayerAgent(AgentConfig, TakesMixedActions, TrainsSeveralAgents):
    """Stands for the agent in the config with which an external player is played."""

    kind: str = "player"
    player: Any = Field(exclude=True)
    action_repeat: int = 1

    def policy(self, spaces: Spaces, weights: Arrays) -> BatchPolicy:
        player: ExternalPlayer = self.player
        return player.policy(spaces, self.action_repeat)

    def trainer(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError

    def steps_per_update(self) -> NoReturn:
        raise NotImplementedError


@dataclass(frozen=True)
class PlayerSnapshot(Stored[Snapshot]):
    """An external player as a snapshot in memory, which has no weights."""

    player: ExternalPlayer

    @classmethod
    def of(cls, player: ExternalPlayer) -> Self:
        place = open_store(player.name)
        manifest = Snapshot(
            files={WEIGHTS: File(path=WEIGHTS, sha256=player.sha256, size=0)},
            run=place.name.replace(":", "-"),
            step=0,
            config={},
            spaces={},
            code={},
            score=Score.of([]),
        )
        return cls(place, manifest, player.sha256, player)

    def arrays(self, name: str) -> Arrays:
        return {}


@dataclass(frozen=True)
class _LoggedPolicy:
    """A controller, with a log of the files that it opens."""

    policy: BatchPolicy
    log: file_accesses.AccessLog
    is_unbatched = True

    def initial_state(self, batch: int) -> Arrays:
        return self.log.build(self.policy.initial_state, batch)

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        acting = functools.partial(self.policy.act, observation, state, rng)
        return self.log.build(acting, deterministic)


def _log_of(name: str) -> file_accesses.AccessLog:
    return file_accesses.log_of(name.partition(":")[0], name)


def _sources(name: str) -> list[str]:
    return list(map(str, sources_of([name.partition(":")[0]]).files.values()))


def _require_current(name: str, outdated: list[str]) -> None:
    if outdated:
        raise InputError(
            f"{name} is out of date in this process: {', '.join(outdated)}, or a file that this "
            "has read, changed after it was loaded. Restart Python."
        )
