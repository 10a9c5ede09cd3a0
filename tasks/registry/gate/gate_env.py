"""The environment in which the gate has both policies play."""

import functools
import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from rollyard.core.errors import InputError
from rollyard.core.secret_detection import masked
from rollyard.envs.config import VERSION, EnvConfig, MetricConfig
from rollyard.envs.spaces import Spaces
from rollyard.envs.vec_env import open_vec_env
from rollyard.infra.stores import Store
from rollyard.tasks.config.gate import GateConfig
from rollyard.tasks.config.loading import validate_as
from rollyard.tasks.config.merging import merged
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies.provenance import differing, differing_in_common
from rollyard.tasks.evaluation.standalone import Playable, playable
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.players.fixed_players import (
    factory_of,
    pinned_snapshots,
    with_pins,
    without_pins_for,
)
from rollyard.tasks.records.commits import Stored
from rollyard.tasks.records.manifests import Snapshot
from rollyard.tasks.records.model_registry import Model

logger = logging.getLogger(__name__)
_SERVING = ("wrappers", "action_repeat")


@dataclass(frozen=True)
class GateEnv:
    """An environment, which is `config.env`, with the rules by which it is played."""

    owner: str
    """Whose environment it is, for messages."""
    config: RunConfig
    spaces: Spaces
    snapshot: Stored[Snapshot] | None = None
    """The snapshot that first played it, which has recorded its code and files."""
    is_other_env: bool = False
    """Whether its episodes differ from those of that snapshot, or there is no snapshot."""
    moved_env: EnvConfig | None = None
    """If a promotion would move the model's environment: the new one."""

    @classmethod
    def of(cls, source: Playable, owner: str) -> Self:
        return cls(owner, source.config, source.spaces, source.snapshot)

    @classmethod
    def of_model(cls, model: Model) -> Self:
        """Its first version's evaluation environment, until the model's history moves that."""
        first = cls.of(playable(model.snapshot(model.versions[0])), f"the model {model.name}")
        return first._with_env(EnvConfig.model_validate(model.env)) if model.env else first

    @classmethod
    def for_promotion(cls, model: Model, own: Self, gate: GateConfig, is_scheduled: bool) -> Self:
        """Where a candidate is judged, given `own`, the environment in which it was evaluated.

        A scheduled run trains on the present data, so `own` takes the place of the model's.
        """
        present, env = cls.of_model(model) if model.production else own, own.config.env
        own.spaces.require_same(present.spaces, present.owner)
        present.require_same_serving(env)
        asked = present._with_env(env) if is_scheduled else present
        asked = asked.with_changes(gate.env, model.store)
        for key in _SERVING:
            if getattr(asked.config.env, key) != getattr(env, key):
                raise InputError(
                    f"gate.env.{key}: a policy is judged as it is served, so a promotion cannot "
                    "change this. Start a new model."
                )
        if asked.config.env != present.config.env:
            asked = replace(asked, moved_env=asked.config.env)
        return asked.for_candidate(own.config, own.spaces, gate.env)

    @functools.cached_property
    def current_spaces(self) -> Spaces:
        """An external player's spaces. Those of an older snapshot keep normalising wrappers."""
        if self.spaces.version == VERSION:
            return self.spaces
        with (
            Watchdog(self.config.stall_seconds, "Building the environment"),
            open_vec_env(factory_of(self.config.env), 1) as envs,
        ):
            return envs.spaces

    def with_changes(self, changes: Mapping[str, Any], store: Store) -> Self:
        """This environment with the keys of `gate.env`."""
        given = merged({"env": without_pins_for(self.config.env, changes)}, {"env": changes})["env"]
        try:
            env = validate_as(EnvConfig, given)
        except InputError as error:
            raise InputError(f"gate.env.{error}") from None
        return self._with_env(with_pins(env, store, list(dict(env.pinned))) if changes else env)

    def for_candidate(self, candidate: RunConfig, spaces: Spaces, given: Collection[str]) -> Self:
        """Adds the candidate's further metrics and its way to start the environment.

        `given` are the keys that `gate.env` has set.
        """
        spaces.require_same(self.spaces, self.owner)
        ours, theirs = self.config.env, candidate.evaluation_env
        keys = differing_settings(ours, theirs)
        if others := [key for key in keys if key not in given]:
            logger.warning(
                "The candidate was made with another %s. It is judged in the environment of %s. "
                "To judge both policies on other data, set gate.env.%s.",
                *(", ".join(f"env.{key}" for key in others), self.owner, others[0]),
            )
        metrics = theirs.metrics | ours.metrics
        for name, metric in theirs.metrics.items():
            if metrics[name] == MetricConfig(reduce=metric.reduce):  # it may add `missing`
                metrics[name] = metric
        starting = () if "id" in keys else ("python", "parallel", "count")
        changes = {key: getattr(theirs, key) for key in starting if key not in given}
        return self._with_env(ours.model_copy(update=changes | {"metrics": metrics}))

    def require_same_serving(self, theirs: EnvConfig) -> None:
        """Refuses a policy whose environment would serve it otherwise than it is judged here."""
        ours = self.config.env
        for key in _SERVING:
            if getattr(ours, key) != getattr(theirs, key):
                was, now = (masked(env.model_dump(mode="json"))[key] for env in (ours, theirs))
                raise InputError(
                    f"env.{key} is {json.dumps(now)}, but {self.owner} is served with "
                    f"{json.dumps(was)}. Restore it (for judging alone, as evaluate.env.{key}), "
                    "or start a new model."
                )

    def _with_env(self, env: EnvConfig) -> Self:
        is_other = self.is_other_env or bool(differing_settings(self.config.env, env))
        config = self.config.model_copy(update={"env": env})
        return replace(self, config=config, is_other_env=is_other)


def differing_settings(old: EnvConfig, new: EnvConfig) -> list[str]:
    """The keys that make the episodes of two environments differ."""
    keys = [key for key in differing(old.learning_keys(), new.learning_keys()) if key != "count"]
    return keys + ["pinned"] * bool(differing_in_common(*map(pinned_snapshots, (old, new))))
