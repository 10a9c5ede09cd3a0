"""Loads the fixed players of a multi-agent environment, which then are part of it."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rollyard.core.errors import InputError
from rollyard.core.player_names import RANDOM, names_an_external_player, names_an_onnx_file
from rollyard.core.protocols import BatchPolicy
from rollyard.envs import input_paths
from rollyard.envs.config import VERSION, EnvConfig
from rollyard.envs.factory import Factory
from rollyard.envs.portable.joint_env import JointEnv, JointObservation
from rollyard.envs.portable.runner import EnvSpaces
from rollyard.envs.portable.seating import Act, StartEpisode
from rollyard.envs.spaces import Spaces
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.config.merging import leaves
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.players.policy_sources import (
    CallableSource,
    PolicySource,
    RandomSource,
    SnapshotSource,
    find_policy_source,
)
from rollyard.tasks.records.manifests import Snapshot
from rollyard.tasks.records.model_registry import MODELS
from rollyard.tasks.runs.lookup import find_snapshot

logger = logging.getLogger(__name__)


def factory_of(
    env: EnvConfig, version: int = VERSION, known: Mapping[str, PolicySource] | None = None
) -> Factory:
    """The factory with its fixed players. `known` has those that are already loaded."""
    factory = Factory.of(env, version)
    controllers = factory.builder.controllers if factory.builder else []
    sources = {name: CallableSource(name, found) for name, found in controllers} | {**(known or {})}
    players = {
        name: _FixedPlayer(name, sources.get(name) or _source(name, env), env)
        for name in env.player_names
    }
    return replace(factory, players=players)


def with_pins(env: EnvConfig, store: Store, others: Sequence[str] = ()) -> EnvConfig:
    """Pins each REF that has no pin to the snapshot that it means now.

    `others` are the names of further players, such as those of `evaluate.env`.
    """
    known = dict(env.pinned)
    refs = sorted(filter(_is_a_ref, {*env.player_names, *others}))
    uris = (_in_store(known[ref], store) if ref in known else _uri(ref, store) for ref in refs)
    return env.model_copy(update={"pinned": tuple(zip(refs, uris, strict=True))})


def run_with_pins(config: RunConfig, store: Store) -> RunConfig:
    """Pins the fixed players of training and of evaluations."""
    env = with_pins(config.env, store, config.evaluation_env.player_names)
    return config.model_copy(update={"env": env})


def pinned_snapshots(env: EnvConfig) -> dict[str, str]:
    """The folder's name for each fixed player that is a REF. It holds a checksum."""
    return {ref: uri.rpartition("/")[2] for ref, uri in env.pinned if ref in env.player_names}


def without_pins_for(env: EnvConfig, changes: Any) -> dict[str, Any]:
    """The config as plain values, less the pins of REFs that `changes` to it name anew."""
    values = [value for _, value in leaves({"env": changes})]
    named = [name for value in values for name in (value if isinstance(value, list) else [value])]
    pinned = [list(pin) for pin in env.pinned if pin[0] not in map(str, named)]
    return env.model_dump(mode="json") | {"pinned": pinned}


def warn_of_moved_pins(run: str, env: EnvConfig, store: Store) -> None:
    for ref, uri in env.pinned:
        try:
            has_moved = _uri(ref, store) != uri
        except InputError:
            continue
        if has_moved:
            logger.warning(
                "%s plays with what %s meant at its start. A new run would take today's.", run, ref
            )


@dataclass(frozen=True)
class _FixedPlayer:
    """It acts on one observation at a time, so an episode depends on its seed alone."""

    name: str
    source: PolicySource
    config: EnvConfig
    _seated: dict[tuple[str, ...], StartEpisode] = field(default_factory=dict)

    def __call__(self, env: JointEnv, agents: Sequence[str]) -> StartEpisode:
        if (key := tuple(agents)) not in self._seated:
            described = env.agents()
            described["fixed"] = [name for name in described["names"] if name not in agents]
            found = EnvSpaces(
                env.observation_space, env.action_space, None, {}, [], env.action_mask, described
            )
            spaces = Spaces.of(found, self.config, VERSION)
            try:
                policy = self.source.policy(spaces, 1)
            except InputError as error:
                raise InputError(f"{self.name} cannot play {', '.join(agents)}: {error}") from None
            self._seated[key] = functools.partial(self._start_episode, spaces, policy)
        return self._seated[key]

    def __reduce__(self) -> tuple[Any, ...]:
        """A policy may hold a session of onnxruntime, so a subprocess makes its own."""
        return type(self), (self.name, self.source, self.config)

    def _start_episode(self, spaces: Spaces, policy: BatchPolicy, rng: np.random.Generator) -> Act:
        state = policy.initial_state(1)

        def act(observation: JointObservation) -> Any:
            nonlocal state
            seen = spaces.read([observation])
            chosen, state = policy.act(seen, state, rng, self.source.deterministic)
            return spaces.env_action(spaces.actions.to_env(chosen)[0])

        return act


def _source(name: str, env: EnvConfig) -> PolicySource:
    if name == RANDOM:
        return RandomSource()
    if names_an_onnx_file(name):
        return find_policy_source(input_paths.located(name), open_store())
    uri = dict(env.pinned)[name]
    try:
        return SnapshotSource.of(name, find_snapshot(uri, open_store(uri)))
    except InputError:
        raise InputError(
            f"The fixed player {name} was the snapshot at {uri}, which is gone. If it has moved, "
            f"set env.pinned=[[{name}, URI]]."
        ) from None


def _is_a_ref(name: str) -> bool:
    return name != RANDOM and not names_an_external_player(name)


def _in_store(uri: str, store: Store) -> str:
    """The store's own copy of a run's or a model's snapshot, since the store may have moved."""
    if store.key_of(uri) is not None:
        return uri
    parts = uri.split("/")
    own = store / "/".join(parts[-4:] if parts[-4:-3] == [MODELS] else parts[-3:])
    return own.uri if own.read(Snapshot.filename) else uri


def _uri(ref: str, store: Store) -> str:
    try:
        return find_snapshot(ref, store).folder.uri
    except InputError as error:
        raise InputError(
            f"A fixed player is a REF, a module:callable, an ONNX file or {RANDOM}. {error}"
        ) from None
